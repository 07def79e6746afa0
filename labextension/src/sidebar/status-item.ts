/** The count of workers in the status bar. */

import { Widget } from '@lumino/widgets';
import { button, element, setShown, setText } from '../view/dom';
import { aliveIn, headline, joined } from '../view/format';
import { workersIcon } from './icon';
import type { WorkersModel } from './model';

export class WorkerCount extends Widget {
  private readonly text = element('span', '');
  private readonly button: HTMLButtonElement;

  constructor(
    private readonly model: WorkersModel,
    onClick: () => void,
  ) {
    super();
    this.button = button('status-item', '', onClick);
    this.button.title = 'Show Workers';
    this.button.append(workersIcon.element({ tag: 'span' }), this.text);
    this.node.append(this.button);
    model.changed.connect(this.render, this);
    this.render();
  }

  private render(): void {
    const count = this.model.watch?.count;
    // The button is hidden, not the widget, whose `isVisible` then tells of the status bar itself.
    setShown(this.button, Boolean(count));
    if (!count) return;
    const { stalled, crashed } = count.states;
    const text = joined(
      headline(count),
      count.single_process && aliveIn(count) > 0 && 'single process',
      stalled ? `${stalled} stalled` : null,
      crashed ? `${crashed} crashed` : null,
    );
    setText(this.text, text);
  }
}
