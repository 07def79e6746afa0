/** A model's dashboard, or whatever stands in for it. The panel and a cell's output both have one. */

import type { Controls } from '../view/controls';
import { Dashboard } from '../view/dashboard';
import { element, keepingFocus } from '../view/dom';
import { type Absence, absenceIn } from './absence';
import type { KernelWatch } from './kernel-watch';
import type { WorkersModel } from './model';

export class Content {
  readonly node = element('div', 'content');
  private dashboard: Dashboard | null = null;
  /** What the node was filled for. */
  private shown: { watch: KernelWatch | null; absence?: string } | null = null;

  constructor(
    private readonly model: WorkersModel,
    private readonly isWatched: () => boolean,
    private readonly standIn: (absence: Absence) => HTMLElement,
  ) {
    this.node.tabIndex = -1;
    model.changed.connect(this.render, this);
  }

  /** The controls, once there is a snapshot to show. */
  get controls(): Controls | null {
    return this.dashboard?.controls ?? null;
  }

  dispose(): void {
    this.model.changed.disconnect(this.render, this);
    this.dashboard?.dispose();
  }

  render(): void {
    const { watch } = this.model;
    const absence = absenceIn(this.model);
    if (this.shown?.watch !== watch || this.shown.absence !== absence?.join()) {
      this.shown = { watch, absence: absence?.join() };
      keepingFocus(this.node, () => {
        this.dashboard?.dispose();
        this.dashboard = watch && !absence ? this.dashboardFor(watch) : null;
        this.node.replaceChildren(absence ? this.standIn(absence) : (this.dashboard?.node ?? ''));
      });
    }
    if (!watch?.snapshot) return;
    this.dashboard?.update(watch.snapshot);
    if (watch.failure) this.dashboard?.showFailure(watch.failure);
  }

  private dashboardFor(watch: KernelWatch): Dashboard {
    return new Dashboard({
      send: watch.send,
      refresh: () => this.model.refresh(),
      isWatched: this.isWatched,
      isConnected: () => watch.kernel.connectionStatus === 'connected',
    });
  }
}
