/** The viewer for an array of any rank: two axes of the reader's choice, zoom, and one cell's curve. */

import { Chart } from "../charts/chart";
import { arrange, button, h, set, write } from "../dom";
import { exact, number, whole } from "../format";
import { type Cell, Grid, type Slice, holds, read } from "./grid";
import { type Edge, Heat, type Place } from "./heat";
import { style } from "../palette";
import type { Labels, Picture, Range, Series, Source, TensorView } from "../snapshot";
import { Surface } from "./surface";

export class ArrayViewer {
  readonly node: HTMLElement;
  private readonly surface = new Surface();
  private readonly frame = set(h("div.cells", this.surface.canvas), { tabindex: 0, role: "img" });
  private readonly controls = h("div.axes");
  private readonly readout = set(h("p.readout"), { role: "status" });
  private readonly note = h("p.note");
  private readonly curve = h("div");
  private readonly reset = button("Reset zoom", () => this.zoom(null));
  private readonly normalise = button("Normalise rows", () =>
    this.change({ normalised: !this.slice.normalised }),
  );
  private tensor!: TensorView;
  private picture!: Picture;
  private slice!: Slice;
  private grid!: Grid;
  private heat: Heat | null = null;
  private detail: Picture | null = null;
  /** The steps that are zoomed in on, from the source. */
  private closer: TensorView | null = null;
  private asked = "";
  private pointed: Place | null = null;
  private pressed: Place | null = null;
  private followed: { index: number[]; chart: Chart; range: Range | null } | null = null;

  constructor(private readonly source: Source) {
    this.node = h("div.array", this.frame, this.readout, this.controls, this.note, this.curve);
    const { frame } = this;
    frame.addEventListener("pointerdown", (event) => {
      if (event.pointerType !== "touch") frame.setPointerCapture(event.pointerId);
      this.point((this.pressed = this.placeOf(event)));
    });
    frame.addEventListener("pointermove", (event) => this.point(this.placeOf(event)));
    frame.addEventListener("pointerup", (event) => this.release(this.placeOf(event)));
    frame.addEventListener("pointercancel", () => (this.pressed = null));
    frame.addEventListener(
      "pointerleave",
      ({ pointerType }) => pointerType === "touch" || this.point(null),
    );
    frame.addEventListener("dblclick", () => this.zoom(null));
    frame.addEventListener("keydown", (event) => this.onKey(event));
    new ResizeObserver(() => this.picture && this.draw()).observe(this.frame);
  }

  update(tensor: TensorView, picture: Picture): void {
    const isNew = `${picture.shape}` !== `${this.picture?.shape}`;
    const labels = this.picture && `${this.labels}`;
    [this.tensor, this.picture] = [tensor, picture];
    const relabelled = `${this.labels}` !== labels;
    this.frame.ariaLabel = `${tensor.key}. Arrows move, Enter draws a cell over the steps, + and - zoom.`;
    if (isNew) {
      const long = picture.shape.flatMap((size, axis) => (size > 1 ? [axis] : []));
      const [columns, rows] = [long.at(-1) ?? 0, long.at(-2) ?? null];
      const index = picture.shape.map(() => 0);
      this.slice = { rows, columns, index, ranges: new Map(), normalised: false };
      this.closer = null;
      this.follow(null);
    }
    if (isNew || relabelled) this.layOutControls();
    this.draw();
    if (this.followed) void this.drawCurve();
  }

  private get rank(): number {
    return this.picture.shape.length;
  }

  private get pictures(): Picture[] {
    const { shape } = this.picture;
    return (this.closer ?? this.tensor).pictures.filter(
      (one) => one.form === "array" && `${one.shape}` === `${shape}`,
    );
  }

  private get isOverSteps(): boolean {
    return this.slice?.rows === this.rank || this.slice?.columns === this.rank;
  }

  /** Steps with different labels have none in common. */
  private get labels(): Labels {
    const differ = this.isOverSteps && this.tensor.pictures.some((one) => one.labels);
    return differ ? [] : (this.picture.labels ?? this.tensor.labels);
  }

  private edge(axis: number): Edge {
    const { pictures, rank, labels, picture } = this;
    if (axis === rank) return { title: "step", name: (i) => whole(pictures[i]!.step) };
    const [title = "", names = []] = labels.length === rank ? labels[axis]! : [];
    const named = names.length === picture.shape[axis];
    return {
      title: title || (rank > 2 ? `axis ${axis}` : ""),
      name: (i) => (named ? names[i]! : `${i}`),
    };
  }

  private layOutControls(): void {
    const { slice, rank } = this;
    const axes = [...Array(rank + 1).keys()];
    const title = (axis: number) => this.edge(axis).title || `axis ${axis}`;
    const choice = (label: string, own: "rows" | "columns", other: "rows" | "columns") => {
      const options = axes.map((axis) => new Option(title(axis), `${axis}`));
      const select = h("select", own === "rows" && new Option("none: bars", "-1"), ...options);
      select.value = `${slice[own] ?? -1}`;
      select.ariaLabel = `${label} of ${this.tensor.key}`;
      select.addEventListener("change", () => {
        const axis = select.value === "-1" ? null : Number(select.value);
        const freed = slice[own] ?? axes.find((one) => one !== axis)!;
        this.change({
          [own]: axis,
          [other]: slice[other] === axis ? freed : slice[other],
          ranges: new Map(),
        });
        this.layOutControls();
        this.controls.querySelectorAll("select")[Number(own === "columns")]!.focus();
      });
      return h("label", label, select);
    };
    const sliders = this.picture.shape.flatMap((size, axis) => {
      if (size < 2 || axis === slice.rows || axis === slice.columns) return [];
      const slider = set(h("input"), { type: "range", max: size - 1, value: slice.index[axis]! });
      const shown = h("span", this.edge(axis).name(slice.index[axis]!));
      slider.ariaLabel = `${title(axis)} of ${this.tensor.key}`;
      slider.addEventListener("input", () => {
        write(shown, this.edge(axis).name((this.slice.index[axis] = slider.valueAsNumber)));
        this.draw();
      });
      return [h("label", title(axis), slider, shown)];
    });
    const choices = [choice("Rows", "rows", "columns"), choice("Columns", "columns", "rows")];
    this.controls.replaceChildren(...choices, ...sliders, this.normalise, this.reset);
  }

  private change(slice: Partial<Slice>): void {
    Object.assign(this.slice, slice);
    this.pointed = null;
    this.draw();
  }

  private draw(): void {
    const { slice, picture, frame, isOverSteps: overSteps } = this;
    if (!overSteps) this.closer = null;
    const used = overSteps ? this.pictures : [picture];
    const canNormalise = slice.rows !== null && used.every((one) => !one.window);
    slice.normalised &&= canNormalise;
    this.normalise.hidden = !canNormalise;
    this.normalise.ariaPressed = `${slice.normalised}`;
    this.reset.hidden = !slice.ranges.size && !this.closer;
    this.grid = new Grid(this.pictures, picture, overSteps ? null : this.detail, slice);
    if (!frame.clientWidth) return;
    const rows = slice.rows === null ? null : this.edge(slice.rows);
    this.heat = new Heat(
      this.surface,
      this.grid,
      rows,
      this.edge(slice.columns),
      frame.clientWidth,
    );
    frame.dataset.box = JSON.stringify(this.heat.box);
    this.point(this.pointed);

    const window = this.grid.window();
    const closer = this.detail?.step === picture.step && holds(this.detail, window);
    const coarse = !(closer && !overSteps) && used.some((one) => !holds(one, window));
    const canAsk = this.source.canQuery && !overSteps;
    if (coarse && canAsk) void this.ask(window);
    const way = canAsk ? "Zoom in for single cells." : "run.tensor() has them all.";
    const { count } = this.closer ?? this.tensor;
    const more = this.source.canQuery ? "Zoom in for the others." : "run.tensor() has them all.";
    const notes = [
      overSteps &&
        used.length < count &&
        `Only ${whole(used.length)} of ${whole(count)} steps are drawn. ${more}`,
      coarse && this.heat.isEmpty && (canAsk ? "Reading…" : `This slice is left out. ${way}`),
      coarse &&
        !this.heat.isEmpty &&
        `Blocks of cells show their value of the largest magnitude. ${way}`,
      !coarse &&
        this.heat.crowded &&
        "Each pixel shows its cells' largest magnitude. Drag to zoom.",
      picture.stats.has("not finite") && "Red is not finite.",
    ];
    write(this.note, notes.filter(Boolean).join(" "));
  }

  private async ask(window: Range[]): Promise<void> {
    const query = { tensor: this.tensor.key, step: this.picture.step, window };
    const asked = JSON.stringify(query);
    if (asked === this.asked) return;
    this.asked = asked;
    const answer = await this.source.query(query).catch(() => null);
    if (asked !== this.asked) return;
    this.detail = answer?.runs[0]?.tensors[0]?.pictures[0] ?? null;
    this.draw();
  }

  private placeOf({ clientX, clientY }: PointerEvent): Place | null {
    const { left, top } = this.surface.canvas.getBoundingClientRect();
    return this.heat?.at(clientX - left, clientY - top) ?? null;
  }

  private point(at: Place | null): void {
    const { rows, columns } = this.grid;
    const inside =
      at && [rows, columns].every(([start, stop], i) => start <= at[i]! && at[i]! < stop);
    const place = (this.pointed = inside ? at : null);
    this.heat?.draw(place && [this.pressed ?? place, place]);
    if (!place) return write(this.readout, "");
    const cell = this.grid.cell(...place);
    const part = this.slice.normalised ? this.grid.shown(...place) : undefined;
    const share = part === undefined ? "" : ` (${number(100 * part, 3)}% of its row)`;
    const isBlock = cell.ranges.some(([start, stop]) => stop - start > 1);
    const value = cell.value === undefined ? "–" : exact(cell.value);
    write(
      this.readout,
      `step ${whole(cell.step)}: ${this.nameOf(cell)} ${isBlock ? "reaches" : "="} ${value}${share}`,
    );
  }

  private nameOf({ ranges }: Pick<Cell, "ranges">): string {
    const parts = ranges.map(([start, stop], axis) => {
      const name = this.edge(axis).name(start);
      return stop - start > 1
        ? `${start}:${stop}`
        : name === `${start}`
          ? name
          : `${start} ${name}`;
    });
    return `[${parts.join(", ")}]`;
  }

  private release(place: Place | null): void {
    const from = this.pressed;
    this.pressed = null;
    if (!from || !place) return;
    if (`${from}` !== `${place}`) {
      this.zoom(from.map((at, i) => [Math.min(at, place[i]!), Math.max(at, place[i]!) + 1]));
    } else {
      const { ranges } = this.grid.cell(...place);
      if (ranges.every(([start, stop]) => stop - start === 1))
        this.follow(ranges.map(([start]) => start));
    }
  }

  private zoom(ranges: Range[] | null): void {
    const { rows, columns } = this.slice;
    this.slice.ranges = new Map(ranges ? [[columns, ranges[1]!]] : []);
    if (ranges && rows !== null) this.slice.ranges.set(rows, ranges[0]!);
    if (!ranges) this.closer = null;
    this.draw();
    void this.readSteps();
  }

  private async readSteps(): Promise<void> {
    const { pictures, slice, rank, tensor } = this;
    const range = slice.ranges.get(rank);
    if (!range || !this.source.canQuery || pictures.length >= (this.closer ?? tensor).count) return;
    const steps: Range = [pictures[range[0]]!.step, (pictures[range[1]]?.step ?? 2 ** 53) - 1];
    const answer = await this.source.query({ tensor: tensor.key, steps }).catch(() => null);
    const found = answer?.runs[0]?.tensors[0];
    if (!found || slice.ranges.get(rank) !== range) return;
    this.closer = found;
    slice.ranges.delete(rank);
    this.change({});
  }

  private onKey(event: KeyboardEvent): void {
    const { grid, slice } = this;
    const ranges = [grid.rows, grid.columns];
    const at = this.pointed ?? (ranges.map(([start]) => start) as Place);
    const moves = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
    const move = moves[event.key as keyof typeof moves];
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || (event.key === "Enter" && event.shiftKey))
      return;
    if (move) {
      this.point(
        ranges.map(([start, stop], i) =>
          Math.max(start, Math.min(stop - 1, at[i]! + move[i]!)),
        ) as Place,
      );
    } else if (factor) {
      const sizes = [slice.rows === null ? 1 : grid.size(slice.rows), grid.size(slice.columns)];
      const scaled = ranges.map(([start, stop], i): Range => {
        const length = Math.min(sizes[i]!, Math.ceil((stop - start) * factor));
        const first = Math.max(0, Math.min(sizes[i]! - length, at[i]! - (length >> 1)));
        return [first, first + length];
      });
      this.zoom(scaled);
    } else if (event.key === "Enter") {
      this.release((this.pressed = at));
    } else if (event.key === "0" || event.key === "Escape") {
      this.zoom(null);
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  }

  /** Draws one cell over the steps. */
  private follow(index: number[] | null): void {
    this.followed?.chart.destroy();
    this.followed = null;
    arrange(this.curve, []);
    if (!index) return;
    const chart: Chart = new Chart(this.nameOf({ ranges: index.map((i) => [i, i + 1]) }), {
      point: (cursor) => chart.point(cursor),
      zoom: (range) => {
        this.followed!.range = range;
        void this.drawCurve();
      },
    });
    this.followed = { index, chart, range: null };
    arrange(this.curve, [chart.node, button("Close", () => this.follow(null))]);
    void this.drawCurve();
  }

  private async drawCurve(): Promise<void> {
    const { followed, tensor } = this;
    const window = followed!.index.map((i): Range => [i, i + 1]);
    const known = this.pictures.filter((one) => holds(one, window));
    const values = Float64Array.from(known, (one) => read(one, followed!.index)!);
    const steps = Float64Array.from(known, (one) => one.step);
    const { key } = tensor;
    let series: Series = {
      key,
      chart: key,
      label: "",
      last: values.at(-1)!,
      steps,
      values,
      means: null,
      band: null,
    };
    if (known.length < tensor.count && this.source.canQuery) {
      const answer = await this.source.query({ tensor: key, window }).catch(() => null);
      series = answer?.runs[0]?.series[0] ?? series;
    }
    if (followed !== this.followed || !series.steps.length) return;
    const [first, last] = [series.steps[0]!, series.steps.at(-1)!];
    const range = followed!.range ?? [first < last ? first : 0, last || 1];
    const label = series.steps.length < tensor.count ? "thinned" : "";
    const line = { label, series, style: style(0), run: 0, clock: null, changes: [] };
    followed!.chart.update([line], {
      range,
      time: false,
      compare: false,
      log: false,
      smoothing: 0,
      smoothAll: false,
    });
  }
}
