/** Draws lines, bands and marks inside a plot. Each line has steps of its own. */

import { nearest, within } from "./curves";
import { remember } from "../dom";
import { ALARM, type Style } from "../palette";
import type { Band, Change, Points, Range, Series } from "../snapshot";

export interface Canvas {
  context: CanvasRenderingContext2D;
  /** Under 1 while another line stands out. */
  strength: number;
  steps: Range;
  x: (step: number) => number;
  y: (value: number) => number;
  top: number;
  bottom: number;
}

interface Labels {
  font: string;
  curve: Points;
}

/** Of the points in one column of pixels it draws the extremes, so that no spike is lost. */
export function line(canvas: Canvas, points: Points, style: Style, width: number, alpha = 1): void {
  const { context } = canvas;
  const [start, stop] = within(points.steps, canvas.steps);
  prepare(canvas, style.colour, alpha, width);
  context.setLineDash(style.dash.map((length) => length * devicePixelRatio));
  for (let i = start; i < stop;) {
    const x = canvas.x(points.steps[i]!);
    let [low, high] = [i, i];
    for (i++; i < stop && canvas.x(points.steps[i]!) - x < 0.5; i++) {
      if (points.values[i]! < points.values[low]!) low = i;
      if (points.values[i]! > points.values[high]!) high = i;
    }
    context.lineTo(x, canvas.y(points.values[Math.min(low, high)]!));
    if (low !== high) context.lineTo(x, canvas.y(points.values[Math.max(low, high)]!));
  }
  context.stroke();
}

export function dots(canvas: Canvas, points: Points, style: Style): void {
  const [start, stop] = within(points.steps, canvas.steps);
  for (let i = start; i < stop; i++) {
    prepare(canvas, style.colour, 1, 1);
    const [x, y] = [canvas.x(points.steps[i]!), canvas.y(points.values[i]!)];
    canvas.context.arc(x, y, 2.2 * devicePixelRatio, 0, 2 * Math.PI);
    canvas.context.fill();
  }
}

export function band(canvas: Canvas, { steps, low, high }: Band, style: Style): void {
  const { context } = canvas;
  const [start, stop] = within(steps, canvas.steps);
  const stride = Math.ceil((stop - start) / 300);
  const edge: [x: number, low: number][] = [];
  prepare(canvas, style.colour, 0.13, 1);
  for (let i = start; i < stop; i += stride) {
    const end = Math.min(stop, i + stride);
    const x = canvas.x(steps[end === stop ? stop - 1 : i]!);
    context.lineTo(x, canvas.y(Math.max(...high.subarray(i, end))));
    edge.push([x, canvas.y(Math.min(...low.subarray(i, end)))]);
  }
  for (const [x, y] of edge.reverse()) context.lineTo(x, y);
  context.fill();
}

/** A cross for NaN, and a triangle that points to where an infinity has gone. */
export function marks(canvas: Canvas, series: Series): void {
  const { context } = canvas;
  const r = 3.5 * devicePixelRatio;
  prepare(canvas, ALARM, 1, 1.6);
  let last = "";
  series.values.forEach((value, i) => {
    if (Number.isFinite(value)) return;
    const [x, sign] = [canvas.x(series.steps[i]!), Math.sign(value) || 0];
    if (last === (last = `${Math.round(x / 2)} ${sign}`)) return;
    const y = sign < 0 ? canvas.bottom - 1.5 * r : canvas.top + 1.5 * r;
    if (sign) {
      context.moveTo(x - r, y + sign * r);
      context.lineTo(x, y - sign * r);
      context.lineTo(x + r, y + sign * r);
      context.closePath();
      return;
    }
    for (const side of [r, -r]) {
      context.moveTo(x - r, y - side);
      context.lineTo(x + r, y + side);
    }
  });
  context.stroke();
}

/** A solid triangle where a line first leaves the axis. */
export function exit(canvas: Canvas, { steps, values }: Points, style: Style): void {
  const { context, top, bottom } = canvas;
  const [start, stop] = within(steps, canvas.steps);
  for (let i = start; i < stop; i++) {
    const y = canvas.y(values[i]!);
    if (y >= top && (y <= bottom || values[i]! >= 0)) continue;
    const [x, r] = [canvas.x(steps[i]!), 4 * devicePixelRatio];
    const [tip, sign] = y < top ? [top, 1] : [bottom, -1];
    prepare(canvas, style.colour, 1, 1);
    context.moveTo(x, tip);
    for (const side of [r, -r]) context.lineTo(x + side, tip + 2 * r * sign);
    return context.fill();
  }
}

/** An upright dashed line at each change. Their names stand where `labels.curve` leaves room. */
export function changes(canvas: Canvas, all: Change[], colour: string, labels?: Labels): void {
  const { context, top, bottom } = canvas;
  const [first, last] = canvas.steps;
  const names = new Map<number, Change[]>();
  for (const change of all.filter(({ step }) => first <= step && step <= last)) {
    remember(names, Math.round(canvas.x(change.step)) + 0.5, () => []).push(change);
  }
  prepare(canvas, colour, 0.85, 1);
  context.setLineDash([3 * devicePixelRatio]);
  for (const x of names.keys()) {
    context.moveTo(x, top);
    context.lineTo(x, bottom);
  }
  context.stroke();
  if (!labels) return;
  const { font, curve } = labels;
  Object.assign(context, { font, textAlign: "left", textBaseline: "middle" });
  const gap = 4 * devicePixelRatio;
  const edges = [...names.keys(), canvas.x(last)];
  [...names].forEach(([x, own], i) => {
    const texts = [[...new Set(own.map(({ name }) => name))].join(", "), `${own[0]!.name}, …`];
    const text = texts.find((one) => x + context.measureText(one).width + 2 * gap < edges[i + 1]!);
    const high = canvas.y(curve.values[nearest(curve.steps, own[0]!.step)]!) < (top + bottom) / 2;
    if (text) context.fillText(text, x + gap, high ? bottom - 2 * gap : top + 2 * gap);
  });
}

function prepare({ context, strength }: Canvas, colour: string, alpha: number, width: number) {
  context.strokeStyle = context.fillStyle = colour;
  context.globalAlpha = alpha * strength;
  context.lineWidth = width * devicePixelRatio;
  context.lineJoin = "round";
  context.setLineDash([]);
  context.beginPath();
}
