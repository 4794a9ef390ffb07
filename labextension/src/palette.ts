/** After Okabe and Ito's palette for colour-blind readers, as in nbtrain/views/render/svg.py. */
const COLOURS = [
  "#2b83c6",
  "#e0760a",
  "#009e73",
  "#cc79a7",
  "#56b4e9",
  "#b59a00",
  "#8a6fd1",
  "#8c8c8c",
];
const DASHES = [[], [6, 3], [2, 3]];

export const ALARM = "#d5402b";

export interface Style {
  colour: string;
  dash: number[];
}

/**
 * A few lines differ in their dashes too, so that colour alone carries no meaning. Past the palette
 * come hues that lie far from their neighbours', and no colour repeats.
 */
export function style(index: number, count = 1): Style {
  const hue = `hsl(${((index * 0.382) % 1) * 360} 60% ${42 + 9 * (index % 3)}%)`;
  const dash = count > COLOURS.length ? [] : DASHES[index % DASHES.length]!;
  return { colour: COLOURS[index] ?? hue, dash };
}

/** For settings that have an order: from purple at 0, through blue and green, to gold at 1. */
export function ramp(share: number): Style {
  return { colour: `hsl(${275 - 230 * share} 62% ${52 - 8 * share}%)`, dash: [] };
}

export function swatch({ colour, dash }: Style): HTMLElement {
  const element = document.createElement("i");
  element.className = "swatch";
  element.style.borderTop = `2px ${dash.length ? (dash[0]! > 2 ? "dashed" : "dotted") : "solid"} ${colour}`;
  return element;
}
