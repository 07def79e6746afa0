import { element } from './dom';

/** Stands where there is nothing to show, and says why. */
export function emptyState(title: string, reason: string, ...extras: Node[]): HTMLElement {
  return element('div', 'empty', element('h3', '', title), element('p', '', reason), ...extras);
}
