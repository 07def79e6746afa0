/** The Workers tab. */

import { Widget } from '@lumino/widgets';
import { button, element, setEnabled, setText } from '../view/dom';
import { emptyState } from '../view/empty-state';
import { joined, messageOf } from '../view/format';
import type { Absence } from './absence';
import { Content } from './content';
import { workersIcon } from './icon';
import type { KernelWatch } from './kernel-watch';
import type { WorkersModel } from './model';

export class WorkersPanel extends Widget {
  readonly content: Content;
  private readonly whose = element('span', 'panel-kernel');

  constructor(private readonly model: WorkersModel) {
    super();
    this.id = 'mpnb-workers';
    this.title.icon = workersIcon;
    this.title.caption = 'Workers';
    this.addClass('mpnb-panel');
    this.node.role = 'region';
    this.node.ariaLabel = 'Workers';
    this.content = new Content(
      model,
      () => this.isVisible,
      (absence) => this.emptyState(absence),
    );
    const heading = element('div', 'panel-heading', element('h2', '', 'Workers'), this.whose);
    this.node.append(heading, this.content.node);
    model.changed.connect(this.nameKernel, this);
  }

  protected override onAfterShow(): void {
    this.model.refresh();
  }

  /** Opening the tab from the keyboard or the palette leaves the focus in it. */
  protected override onActivateRequest(): void {
    if (!this.node.matches(':focus-within')) this.content.node.focus();
  }

  private nameKernel(): void {
    const { client, watch, name } = this.model;
    setText(this.whose, joined(name, watch && client?.sessionContext.kernelDisplayName));
  }

  private emptyState([title, reason]: Absence): HTMLElement {
    const { watch } = this.model;
    const extras = watch?.presence === 'not loaded' ? this.loadButton(watch) : [];
    return emptyState(title, reason, ...extras);
  }

  private loadButton(watch: KernelWatch): Node[] {
    const outcome = element('p', 'load-outcome');
    outcome.role = 'status';
    const load = button('button', 'Load mpnb', async () => {
      setEnabled(load, false);
      setText(
        outcome,
        watch.kernel.status === 'busy' ? 'Waiting for the running cell to end.' : '',
      );
      try {
        await watch.load();
        setText(outcome, '');
      } catch (error) {
        const text = messageOf(error);
        const missing = text.includes("No module named 'mpnb'");
        setText(outcome, missing ? `${text}\nInstall mpnb in this kernel’s environment.` : text);
      }
      setEnabled(load, true);
      this.model.refresh();
    });
    load.classList.add('mpnb-primary');
    return [load, outcome];
  }
}
