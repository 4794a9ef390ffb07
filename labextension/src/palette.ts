/** After Okabe and Ito's palette for colour-blind readers, as in nbtrain/views/svg.py. */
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

/** Neighbours differ in their dashes too, so that colour alone carries no meaning. */
export function style(index: number): Style {
  return { colour: COLOURS[index % COLOURS.length]!, dash: DASHES[index % DASHES.length]! };
}

export function swatch({ colour, dash }: Style): HTMLElement {
  const element = document.createElement("i");
  element.className = "swatch";
  element.style.borderTop = `2px ${dash.length ? (dash[0]! > 2 ? "dashed" : "dotted") : "solid"} ${colour}`;
  return element;
}
