import { button, setText } from './dom';

const SAID_MS = 2000;

/** Copies `text`. A page served over plain HTTP may not, and gets `shown` selected instead. */
export function copyButton(shown: HTMLElement, text: () => string): HTMLButtonElement {
  const node = button('button', 'Copy', async () => {
    try {
      await navigator.clipboard.writeText(text());
      setText(node, 'Copied');
    } catch {
      shown.closest('details')?.toggleAttribute('open', true);
      window.getSelection()?.selectAllChildren(shown);
      setText(node, 'Selected');
    }
    window.setTimeout(() => setText(node, 'Copy'), SAID_MS);
  });
  return node;
}
