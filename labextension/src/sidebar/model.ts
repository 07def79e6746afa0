/** Follows the active notebook's kernel, through changes of notebook, of kernel, and restarts. */

import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import type { Kernel } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';
import { Poller } from '../poller';
import { type Demand, KernelWatch } from './kernel-watch';

const DOWN: Kernel.Status[] = ['restarting', 'autorestarting', 'terminating', 'dead'];

export class WorkersModel {
  readonly changed = new Signal<this, void>(this);
  notebook: NotebookPanel | null = null;
  watch: KernelWatch | null = null;
  private poller: Poller | null = null;

  constructor(
    private readonly notebooks: INotebookTracker,
    private readonly demand: () => Demand,
  ) {
    notebooks.currentChanged.connect(this.follow, this);
    this.follow();
  }

  refresh(): void {
    this.poller?.hurry();
  }

  /** Resolves once a snapshot has been asked for and shown. */
  async refreshNow(): Promise<void> {
    if (this.watch) await this.poll(this.watch, 'snapshot');
  }

  private follow(): void {
    const notebook = this.notebooks.currentWidget;
    if (notebook !== this.notebook) {
      if (this.notebook) Signal.disconnectBetween(this.notebook.sessionContext, this);
      notebook?.sessionContext.kernelChanged.connect(this.follow, this);
      notebook?.sessionContext.propertyChanged.connect(this.follow, this);
      notebook?.sessionContext.statusChanged.connect(this.onStatus, this);
      this.notebook = notebook;
    }
    const kernel = notebook?.sessionContext.session?.kernel ?? null;
    if (kernel !== (this.watch?.kernel ?? null)) this.watchAfresh(kernel);
    this.changed.emit();
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (!DOWN.includes(status)) return;
    this.watchAfresh(this.watch?.kernel ?? null);
    this.changed.emit();
  }

  private watchAfresh(kernel: Kernel.IKernelConnection | null): void {
    this.watch?.dispose();
    this.poller?.dispose();
    const watch = kernel && new KernelWatch(kernel);
    this.watch = watch;
    // A poller of its own, so that a kernel that hangs does not hold up the next.
    this.poller = watch && new Poller(() => this.poll(watch, this.demand()));
  }

  private async poll(watch: KernelWatch, demand: Demand): Promise<void> {
    if ((await watch.refresh(demand)) && watch === this.watch) this.changed.emit();
  }
}
