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
  node.addEventListener('click', () => node.ariaDisabled === 'true' || onClick());
  return node;
}

/** Not `disabled`, which would take the focus from a button that has just been pressed. */
export function setEnabled(node: HTMLButtonElement, enabled: boolean): void {
  setAttribute(node, 'aria-disabled', String(!enabled));
}

export function svg<Tag extends keyof SVGElementTagNameMap>(
  tag: Tag,
  attributes: Record<string, string> = {},
): SVGElementTagNameMap[Tag] {
  const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** A state's shape. The word beside it is what a screen reader gets. */
export function mark(): HTMLElement {
  const node = element('span', 'mark');
  node.ariaHidden = 'true';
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

/**
 * Run `change`, and keep the focus in `root` if it was there. If its holder has gone, the heading of
 * the nearest section takes it, or else `root`: never a button, which a repeated key would press.
 */
export function keepingFocus(root: HTMLElement, change: () => void): void {
  const focused = () => (root.getRootNode() as Document | ShadowRoot).activeElement;
  const holder = focused();
  const heirs: (HTMLElement | null)[] = [];
  if (holder instanceof HTMLElement && root.contains(holder)) {
    heirs.push(holder);
    for (let node = holder; node !== root; node = node.parentElement ?? root) {
      heirs.push(node.querySelector(':scope > summary'));
    }
    heirs.push(root);
  }
  change();
  const heir = heirs.find((node) => node?.isConnected && node.getClientRects().length > 0);
  if (heir && heir !== focused()) heir.focus({ preventScroll: true });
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
  readonly heading = element('summary', '', this.title, this.detail);
  readonly node: HTMLDetailsElement;
  private suggested: boolean | null = null;

  constructor(title: string, ...body: Node[]) {
    setText(this.title, title);
    this.node = element('details', 'section', this.heading, ...body);
    this.node.open = true;
  }

  /** Acts only on a change, so that the user's own folding lasts, and not under their focus. */
  suggestOpen(open: boolean): void {
    const inUse = this.node.matches(':focus-within') && !this.heading.matches(':focus');
    if (open !== this.suggested && (open || !inUse)) this.node.open = open;
    this.suggested = open;
  }
}
