/** A canvas with a framed area for cells or bars, in CSS pixels. */

import { roundTicks } from "../charts/axis";
import { h } from "../dom";
import { tick } from "../format";
import { ALARM, style } from "../palette";

export interface Box {
  left: number;
  top: number;
  width: number;
  height: number;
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
  shade(box: Box, value: number, largest: number): void {
    if (!Number.isFinite(value)) return this.fill(box, ALARM);
    const strength = 0.08 + 0.92 * Math.sqrt(Math.abs(value) / largest);
    if (value) this.fill(box, style(Number(value < 0)).colour, strength);
  }

  /** Beside a box: the shades from `high` down to `low`, with their values. */
  colourBar({ left, top, width, height }: Box, low: number, high: number): void {
    const bar = { left: left + width + 8, top, width: 8, height };
    for (let y = 0; y < height; y++) {
      const value = high - ((high - low) * (y + 0.5)) / height;
      this.shade({ ...bar, top: top + y, height: 1 }, value, Math.max(high, -low));
    }
    this.outline(bar, 0.25);
    for (const value of high > low ? roundTicks(low, high, height > 90 ? 4 : 2) : [low]) {
      const y = top + (height * (high - value)) / (high - low || 1);
      this.text(tick(value, 6), bar.left + 12, y, "left");
    }
  }

  /** Values from `low` at the bottom to `high` at the top, left of a box. */
  valueAxis({ left, top, width, height }: Box, low: number, high: number): void {
    for (const value of roundTicks(low, high, 5)) {
      const y = top + (height * (high - value)) / (high - low);
      this.fill({ left, top: Math.round(y), width, height: 1 }, "#888", 0.2);
      this.text(tick(value, 6), left - 5, y, "right");
    }
  }
}
