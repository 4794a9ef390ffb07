type Child = Node | string | null | false;

/** An element such as `h("td.number", "1.5")`. Strings become text, never markup. */
export function h<Tag extends keyof HTMLElementTagNameMap>(
  selector: Tag | `${Tag}.${string}`,
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag as Tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child !== null && child !== false));
  return element;
}

export function svg(
  tag: string,
  attributes: Record<string, string | number>,
  ...children: (Node | string)[]
): SVGElement {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  element.append(...children);
  return set(element, attributes);
}

export function set<T extends Element>(element: T, attributes: Record<string, string | number>): T {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  return element;
}

export function button(label: string, onClick: () => void): HTMLButtonElement {
  const element = set(h("button", label), { type: "button" });
  element.addEventListener("click", onClick);
  return element;
}

/** A head and its rows, each after its picture. The first `labels` columns are text. */
export function textTable(
  [head, ...rows]: string[][],
  labels: number,
  pictures: string[] = [],
): HTMLElement | null {
  const row = (tag: "th" | "td", texts: string[], first: Node | null) =>
    h(
      "tr",
      pictures.length > 0 && h(tag, first),
      ...texts.map((text, i) => {
        const isText = i < labels || rows.some((own) => own[i]!.length > 24);
        return isText ? h(`${tag}.label`, text) : h(tag, text);
      }),
    );
  if (!head) return null;
  const body = rows.map((texts, i) =>
    row("td", texts, pictures[i] ? set(h("img"), { src: pictures[i], alt: "" }) : null),
  );
  const whole = h("table", h("thead", row("th", head, null)), h("tbody", ...body));
  return set(h("div.scroll", whole), { tabindex: 0 });
}

/** Leaves an unchanged text alone, so that a selection survives the next frame. */
export function write(element: Element, text: string): void {
  if (element.textContent !== text) element.textContent = text;
}

/** Leaves children that are in place alone, so that they keep their focus and scroll position. */
export function arrange(parent: Element, children: Element[]): void {
  children.forEach((child, i) => {
    if (parent.children[i] !== child) parent.insertBefore(child, parent.children[i] ?? null);
  });
  while (parent.children.length > children.length) parent.lastElementChild!.remove();
}

export function remember<K, V>(cache: Map<K, V>, key: K, make: () => V): V {
  if (!cache.has(key)) cache.set(key, make());
  return cache.get(key)!;
}
