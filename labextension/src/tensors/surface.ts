/** A canvas with a framed area for cells or bars, in CSS pixels. */

import { roundTicks } from "../charts/axis";
import { h } from "../dom";
import { tick } from "../format";
import { ALARM, style } from "../palette";
import type { Range } from "../snapshot";

export interface Box {
  left: number;
  top: number;
  width: number;
  height: number;
}

const NARROW = 0.25; // of the largest magnitude

/**
 * The range that a scale spans: from zero, unless that would not tell the values apart.
 * nbtrain/views/render/svg_tensors.py has the same rule.
 */
export function scaleOf(low: number, high: number): Range {
  const isNarrow = low < high && high - low < NARROW * Math.max(high, -low);
  return isNarrow ? [low, high] : [Math.min(0, low), Math.max(0, high)];
}

/** From 0 to 1: by the square root from zero, or evenly over a range that is far from that. */
export function strength(value: number, [low, high]: Range): number {
  if (low <= 0 && high >= 0) return Math.sqrt(Math.abs(value) / (Math.max(high, -low) || 1));
  return (Math.abs(value) - Math.min(Math.abs(low), Math.abs(high))) / (high - low);
}

export class Surface {
  readonly canvas = h("canvas");
  readonly context = this.canvas.getContext("2d")!;
  private ink = "";
  private family = "";

  /** Clears it. The colour and the font are those of the text around it. */
  begin(width: number, height: number): void {
    const { canvas, context } = this;
    ({ color: this.ink, fontFamily: this.family } = getComputedStyle(canvas));
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `10px ${this.family}`;
    context.textBaseline = "middle";
  }

  width(text: string): number {
    this.context.font = `10px ${this.family}`;
    return this.context.measureText(text).width;
  }

  text(text: string, x: number, y: number, align: CanvasTextAlign, turn = 0, colour = ""): void {
    const { context } = this;
    context.save();
    Object.assign(context, { textAlign: align, fillStyle: colour || this.ink });
    context.globalAlpha = colour ? 1 : 0.8;
    context.translate(x, y);
    context.rotate(turn);
    context.fillText(text, 0, 0);
    context.restore();
  }

  fill({ left, top, width, height }: Box, colour: string, alpha = 1): void {
    Object.assign(this.context, { fillStyle: colour, globalAlpha: alpha });
    this.context.fillRect(left, top, width, height);
  }

  outline({ left, top, width, height }: Box, alpha: number): void {
    Object.assign(this.context, { strokeStyle: this.ink, globalAlpha: alpha });
    this.context.strokeRect(left - 0.5, top - 0.5, width + 1, height + 1);
  }

  /** Blue is positive, orange negative, and red not finite. Only zero is blank. */
  shade(box: Box, value: number, range: Range): void {
    if (!Number.isFinite(value)) return this.fill(box, ALARM);
    const alpha = 0.08 + 0.92 * strength(value, range);
    if (value) this.fill(box, style(Number(value < 0)).colour, alpha);
  }

  /** Beside a box: the shades from `high` down to `low`, with their values. */
  colourBar({ left, top, width, height }: Box, low: number, high: number): void {
    const bar = { left: left + width + 8, top, width: 8, height };
    for (let y = 0; y < height; y++) {
      const value = high * (1 - (y + 0.5) / height) + low * ((y + 0.5) / height);
      this.shade({ ...bar, top: top + y, height: 1 }, value, [low, high]);
    }
    this.outline(bar, 0.25);
    for (const value of high > low ? roundTicks(low, high, height > 90 ? 4 : 2) : [low]) {
      const y = top + (height * (high - value)) / (high - low || 1);
      this.text(tick(value, high > low ? 10 : 6), bar.left + 12, y, "left");
    }
  }

  /** Values from `low` at the bottom to `high` at the top, left of a box. */
  valueAxis({ left, top, width, height }: Box, low: number, high: number): void {
    for (const value of roundTicks(low, high, 5)) {
      const y = top + (height * (high - value)) / (high - low);
      this.fill({ left, top: Math.round(y), width, height: 1 }, "#888", 0.2);
      this.text(tick(value), left - 5, y, "right");
    }
  }
}
