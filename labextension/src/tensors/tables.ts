/** A logged table, sorted by a click on a column's head. */

import { button, h, set } from "../dom";
import { exact, number, whole } from "../format";
import type { Picture } from "../snapshot";

/** Null is a missing value. See nbtrain/views/model/table_pictures.py. */
type Cell = string | number | null | { image: string; caption?: string; title?: string };

const FIRST_ROWS = 300;
const LONG = 24; // characters
const NUMBER = /^(-?inf|nan)$/;
const collator = new Intl.Collator([], { numeric: true });

export class TableViewer {
  readonly node = h("div");
  private readonly scroll = set(h("div.scroll.logged"), { tabindex: 0 });
  private picture!: Picture;
  private column = -1;
  private sign = 1;
  private limit = FIRST_ROWS;

  update(picture: Picture): void {
    this.picture = picture;
    const [head = [], ...rows] = picture.text.split("\n").map((line) => JSON.parse(line) as Cell[]);
    const { column, sign } = this;
    if (column >= 0 && column < head.length)
      rows.sort((a, b) => order(a[column]!, b[column]!, sign));
    const isText = head.map((_, i) =>
      rows.some((row) => isPicture(row[i]) || (typeof row[i] === "string" && !NUMBER.test(row[i]))),
    );
    const heads = head.map((label, i) => {
      const arrow = i === column ? (sign > 0 ? " ▲" : " ▼") : "";
      const cell = h(
        isText[i] ? "th.label" : "th",
        button(`${label}${arrow}`, () => this.sort(i)),
      );
      return arrow ? set(cell, { "aria-sort": sign > 0 ? "ascending" : "descending" }) : cell;
    });
    const cell = (value: Cell, i: number) => {
      if (isPicture(value)) {
        const { image, caption = "", title = caption } = value;
        return h("td.label", set(h("img"), { src: image, alt: title, title }), caption);
      }
      if (typeof value === "string" && value.length > LONG) return h("td.label.long", value);
      if (typeof value !== "number") return h(isText[i] ? "td.label" : "td", value ?? "–");
      const text = Number.isInteger(value) ? `${value}` : number(value);
      return set(h("td", text), { title: exact(value) });
    };
    const body = rows.slice(0, this.limit).map((row) => h("tr", ...row.map(cell)));
    this.scroll.replaceChildren(h("table", h("thead", h("tr", ...heads)), h("tbody", ...body)));
    const more = button(`Show all ${whole(rows.length)} rows`, () => {
      this.limit = Infinity;
      this.update(this.picture);
    });
    while (this.scroll.nextSibling) this.scroll.nextSibling.remove();
    if (!this.scroll.parentNode) this.node.append(this.scroll);
    if (rows.length > this.limit) this.node.append(more);
  }

  private sort(column: number): void {
    [this.sign, this.column] = [column === this.column ? -this.sign : 1, column];
    this.update(this.picture);
    this.node.querySelectorAll<HTMLElement>("th button")[column]?.focus();
  }
}

function isPicture(cell: Cell | undefined) {
  return typeof cell === "object" && cell !== null;
}

/** Missing values come last either way. */
function order(a: Cell, b: Cell, sign: number): number {
  if (a === null || b === null) return +(a === null) - +(b === null);
  const [x, y] = [a, b].map((cell) => (cell === "" ? NaN : +`${cell}`.replace(/inf$/, "Infinity")));
  if (Number.isNaN(x) && Number.isNaN(y)) return sign * collator.compare(`${a}`, `${b}`);
  return (
    sign * (+Number.isNaN(x) - +Number.isNaN(y) || x! - y! || collator.compare(`${a}`, `${b}`))
  );
}
