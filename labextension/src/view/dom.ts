/** The view's only ways into the page. None parses HTML, so a user's text stays text. */

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  name: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const node = document.createElement(tag);
  if (name) node.className = `mpnb-${name}`;
  node.append(...children);
  return node;
}

export function button(name: string, label: string, onClick: () => void): HTMLButtonElement {
  const node = element('button', name, label);
  node.type = 'button';
  node.addEventListener('click', onClick);
  return node;
}

/** Writing equal text would cost a layout, and drop the user's selection. */
export function setText(node: Node, text: string): void {
  if (node.textContent !== text) node.textContent = text;
}

export function setAttribute(node: Element, name: string, value: string): void {
  if (node.getAttribute(name) !== value) node.setAttribute(name, value);
}

export function setShown(node: Element, shown: boolean): void {
  node.toggleAttribute('hidden', !shown);
}

/** Set the text, and hide the element if there is none. */
export function setNote(node: Element, text: string): void {
  setText(node, text);
  setShown(node, text !== '');
}

export interface Row<Item> {
  readonly node: HTMLElement;
  update(item: Item): void;
}

/** Keeps a row for each key, so that focus, selection and folds outlast an update. */
export class Rows<Item> {
  private rows = new Map<string, Row<Item>>();

  constructor(
    readonly node: HTMLElement,
    private readonly keyOf: (item: Item) => string,
    private readonly create: () => Row<Item>,
  ) {}

  update(items: readonly Item[]): void {
    const rows = new Map<string, Row<Item>>();
    for (const item of items) {
      let key = this.keyOf(item);
      while (rows.has(key)) key += '+';
      const row = this.rows.get(key) ?? this.create();
      row.update(item);
      rows.set(key, row);
    }
    for (const [key, row] of this.rows) if (!rows.has(key)) row.node.remove();
    let next = this.node.firstChild;
    for (const { node } of rows.values()) {
      if (node === next) next = node.nextSibling;
      else this.node.insertBefore(node, next);
    }
    this.rows = rows;
  }
}

/** A heading that folds what is under it. */
export class Section {
  readonly title = element('span', 'section-title');
  readonly detail = element('span', 'section-detail');
  readonly node: HTMLDetailsElement;

  constructor(title: string, ...body: Node[]) {
    setText(this.title, title);
    const heading = element('summary', '', this.title, this.detail);
    this.node = element('details', 'section', heading, ...body);
    this.node.open = true;
  }
}
