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

  private get kernel(): Kernel.IKernelConnection | null {
    return this.notebook?.sessionContext.session?.kernel ?? null;
  }

  private follow(): void {
    const notebook = this.notebooks.currentWidget;
    if (notebook !== this.notebook) {
      if (this.notebook) Signal.disconnectBetween(this.notebook.sessionContext, this);
      notebook?.sessionContext.kernelChanged.connect(this.follow, this);
      notebook?.sessionContext.propertyChanged.connect(this.follow, this);
      notebook?.sessionContext.statusChanged.connect(this.onStatus, this);
      notebook?.sessionContext.connectionStatusChanged.connect(this.onConnection, this);
      this.notebook = notebook;
    }
    if (this.kernel !== (this.watch?.kernel ?? null)) this.watchAfresh();
    else this.changed.emit();
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (DOWN.includes(status)) this.watchAfresh({ asking: false });
    else if (!this.poller) this.watchAfresh();
  }

  /** A request made before this is lost, and another process may be at the other end now. */
  private onConnection(_: unknown, status: Kernel.ConnectionStatus): void {
    if (status === 'connected') this.watchAfresh();
  }

  private watchAfresh({ asking } = { asking: true }): void {
    this.watch?.dispose();
    this.poller?.dispose();
    const watch = this.kernel && new KernelWatch(this.kernel);
    this.watch = watch;
    // A poller of its own, so that a kernel that hangs does not hold up the next.
    this.poller = watch && asking ? new Poller(() => this.poll(watch, this.demand())) : null;
    this.changed.emit();
  }

  private async poll(watch: KernelWatch, demand: Demand): Promise<void> {
    if ((await watch.refresh(demand)) && watch === this.watch) this.changed.emit();
  }
}
