/** A chart as a file: its raw lines as SVG, and its numbers as CSV. */

import type { Axis } from "./axis";
import { roundTicks } from "./axis";
import type { Line } from "./chart";
import { finite, within } from "./curves";
import { h, set, svg } from "../dom";
import { tick, whole } from "../format";
import type { Range } from "../snapshot";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [640, 340, 70, 620, 30, 300];

export function downloadCsv(title: string, lines: Line[]): void {
  const grouped = lines.some((line) => line.moments);
  const rows = lines.flatMap(({ label, series, moments }) =>
    Array.from(series.steps, (step, i) => {
      const { spread, count } = moments?.[i] ?? { spread: NaN, count: 1 };
      const more = grouped ? [Number.isNaN(spread) ? "" : spread, count] : [];
      return [quoted(label), quoted(series.key), step, series.values[i], ...more].join(",");
    }),
  );
  const head = `line,key,step,value${grouped ? ",std,runs" : ""}`;
  const thinned = lines.some(({ series }) => series.means) ? "-thinned" : "";
  save(`${title}${thinned}.csv`, [head, ...rows, ""].join("\n"), "text/csv");
}

export function downloadSvg(title: string, lines: Line[], axis: Axis, [first, last]: Range): void {
  const x = (step: number) => LEFT + ((RIGHT - LEFT) * (step - first)) / (last - first);
  const y = (value: number) =>
    BOTTOM - (BOTTOM - TOP) * Math.max(-9, Math.min(9, axis.place(value)));
  const path = (steps: ArrayLike<number>, values: ArrayLike<number>) => {
    const [start, stop] = within(steps, [first, last]);
    const corner = (i: number) => `${x(steps[i]!).toFixed(1)} ${y(values[i]!).toFixed(1)}`;
    return Array.from({ length: stop - start }, (_, i) => corner(start + i));
  };
  const text = (content: string, at: Range, anchor: string) =>
    svg("text", { x: at[0], y: at[1], "text-anchor": anchor }, content);
  const frame = { x: LEFT, y: TOP, width: RIGHT - LEFT, height: BOTTOM - TOP };
  const stroke = ({ style, diverged, thin }: Line) => ({
    stroke: style.colour,
    "stroke-dasharray": diverged ? "1 3" : style.dash.join(" ") || "none",
    "stroke-width": thin ? 1 : 1.6,
  });
  const [low, high] = axis.range;
  const named = ({ label, diverged, series }: Line) => {
    const [start, stop] = within(series.steps, [first, last]);
    const values = [...series.values].slice(start, stop);
    const notes = [
      diverged ? "diverged" : !values.every(Number.isFinite) && "not all finite",
      values.some((value) => value < low || value > high) && "beyond the axis",
    ].filter(Boolean);
    return notes.length ? `${label} (${notes.join(", ")})` : label;
  };
  const curves = lines.flatMap((line) => {
    const { series, style } = line;
    const { steps, values } = finite(series);
    const { band } = series;
    const edge = band
      ? [...path(band.steps, band.high), ...path(band.steps, band.low).reverse()]
      : [];
    return [
      svg("polygon", { points: edge.join(" "), fill: style.colour, opacity: 0.15 }),
      svg("polyline", {
        points: path(steps, values).join(" "),
        fill: "none",
        ...stroke(line),
      }),
    ];
  });
  const legend = lines.flatMap((line, i) => [
    svg("path", { d: `M${LEFT} ${HEIGHT + 16 * i + 4}h18`, ...stroke(line) }),
    text(named(line), [LEFT + 24, HEIGHT + 16 * i + 8], "start"),
  ]);
  const height = HEIGHT + 16 * lines.length + 4;
  const image = svg(
    "svg",
    {
      width: WIDTH,
      height,
      viewBox: `0 0 ${WIDTH} ${height}`,
      "font-family": "sans-serif",
      "font-size": 12,
    },
    svg("clipPath", { id: "frame" }, svg("rect", frame)),
    text(title, [LEFT, TOP - 10], "start"),
    ...axis
      .ticks()
      .flatMap((value) => [
        svg("path", { d: `M${LEFT} ${y(value)}H${RIGHT}`, stroke: "#ddd" }),
        text(tick(value), [LEFT - 6, y(value) + 4], "end"),
      ]),
    ...roundTicks(first, last, 6)
      .filter(Number.isInteger)
      .map((step) => text(whole(step), [x(step), BOTTOM + 16], "middle")),
    text("step", [(LEFT + RIGHT) / 2, BOTTOM + 32], "middle"),
    svg("g", { "clip-path": "url(#frame)" }, ...curves),
    svg("rect", { ...frame, fill: "none", stroke: "#888" }),
    ...legend,
  );
  save(`${title}.svg`, new XMLSerializer().serializeToString(image), "image/svg+xml");
}

/** Text that a spreadsheet would take for a formula gets an apostrophe, as in `nbtrain export`. */
function quoted(text: string): string {
  return `"${text.replace(/(^|[;\t\r\n])(?=\s*[=+\-@])/g, "$1'").replaceAll('"', '""')}"`;
}

function save(name: string, content: string, type: string): void {
  const href = URL.createObjectURL(new Blob([content], { type }));
  set(h("a"), { href, download: name.replace(/[^\w.=-]+/g, "_") }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
