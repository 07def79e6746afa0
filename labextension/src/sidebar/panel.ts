/** The Workers tab. */

import { Widget } from '@lumino/widgets';
import type { Controls } from '../view/controls';
import { Dashboard } from '../view/dashboard';
import { button, element, setText } from '../view/dom';
import { emptyState } from '../view/empty-state';
import { messageOf } from '../view/format';
import { workersIcon } from './icon';
import type { KernelWatch } from './kernel-watch';
import type { WorkersModel } from './model';

export class WorkersPanel extends Widget {
  private readonly notebookName = element('span', 'panel-notebook');
  private readonly content = element('div', 'panel-content');
  private dashboard: Dashboard | null = null;
  /** What the content was made for. */
  private shown: { watch: KernelWatch | null; title: string } | null = null;

  constructor(private readonly model: WorkersModel) {
    super();
    this.id = 'mpnb-workers';
    this.title.icon = workersIcon;
    this.title.caption = 'Workers';
    this.addClass('mpnb-panel');
    this.node.role = 'region';
    this.node.ariaLabel = 'Workers';
    const heading = element(
      'div',
      'panel-heading',
      element('h2', '', 'Workers'),
      this.notebookName,
    );
    this.node.append(heading, this.content);
    model.changed.connect(this.render, this);
    this.render();
  }

  /** The controls, once the panel has a snapshot to show. */
  get controls(): Controls | null {
    return this.dashboard?.controls ?? null;
  }

  protected override onAfterShow(): void {
    this.model.refresh();
  }

  private render(): void {
    const { notebook, watch } = this.model;
    setText(this.notebookName, notebook?.title.label ?? '');
    if (!notebook) {
      this.showEmpty('No notebook', 'Open a notebook to see its workers.');
    } else if (!watch || watch.kernel.status === 'dead') {
      this.showEmpty('No kernel', 'Choose a Python kernel for this notebook.');
    } else if (watch.presence === 'not python') {
      this.showEmpty('Not a Python kernel', 'mpnb works in IPython kernels.');
    } else if (watch.presence === 'not loaded') {
      const reason = 'Load it now, or put %load_ext mpnb in the first cell.';
      this.showEmpty('mpnb is not loaded', reason, () => this.loadButton(watch));
    } else if (watch.snapshot) {
      this.showDashboard(watch);
    } else if (watch.failure) {
      this.showEmpty('mpnb cannot read its workers', watch.failure);
    } else {
      this.showEmpty('Waiting for the kernel', 'It is starting, or has not answered yet.');
    }
  }

  private replaceContent(title: string, create: () => HTMLElement): void {
    const { watch } = this.model;
    if (this.shown?.watch === watch && this.shown.title === title) return;
    this.shown = { watch, title };
    this.dashboard?.dispose();
    this.dashboard = null;
    this.content.replaceChildren(create());
  }

  private showEmpty(title: string, reason: string, extras: () => Node[] = () => []): void {
    this.replaceContent(title, () => emptyState(title, reason, ...extras()));
  }

  private showDashboard(watch: KernelWatch): void {
    this.replaceContent('Dashboard', () => {
      const refresh = () => this.model.refresh();
      this.dashboard = new Dashboard(watch.send, refresh, () => this.isVisible);
      return this.dashboard.node;
    });
    if (watch.snapshot) this.dashboard?.update(watch.snapshot);
    this.dashboard?.showFailure(watch.failure);
  }

  private loadButton(watch: KernelWatch): Node[] {
    const outcome = element('p', 'load-outcome');
    outcome.role = 'status';
    const load = button('button', 'Load mpnb', async () => {
      load.disabled = true;
      setText(
        outcome,
        watch.kernel.status === 'busy' ? 'Waiting for the running cell to end.' : '',
      );
      try {
        await watch.load();
        setText(outcome, '');
      } catch (error) {
        setText(outcome, `${messageOf(error)}\nIs mpnb installed in this kernel’s environment?`);
      }
      load.disabled = false;
      this.model.refresh();
    });
    load.classList.add('mpnb-primary');
    return [load, outcome];
  }
}
