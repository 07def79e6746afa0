/** Follows a notebook's or a console's kernel, through changes of kernel and restarts. */

import type { Kernel } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';
import { Poller } from '../poller';
import type { Client } from './clients';
import { type Demand, KernelWatch } from './kernel-watch';

const DOWN: Kernel.Status[] = ['restarting', 'autorestarting', 'terminating', 'dead'];

export class WorkersModel {
  readonly changed = new Signal<this, void>(this);
  client: Client | null = null;
  watch: KernelWatch | null = null;
  private poller: Poller | null = null;

  constructor(
    private readonly demand: () => Demand,
    private readonly widget?: string,
  ) {}

  follow(client: Client | null): void {
    if (client !== this.client) {
      Signal.disconnectReceiver(this);
      client?.title.changed.connect(this.onChange, this);
      client?.sessionContext.kernelChanged.connect(this.onChange, this);
      client?.sessionContext.statusChanged.connect(this.onStatus, this);
      client?.sessionContext.connectionStatusChanged.connect(this.onConnection, this);
      client?.sessionContext.ready.then(() => this.onChange());
      this.client = client;
    }
    this.onChange();
  }

  /** Whose kernel it is, as its tab says. */
  get name(): string {
    return this.client?.title.label ?? '';
  }

  refresh(): void {
    this.poller?.hurry();
  }

  /** Resolves once a snapshot has been asked for and shown. */
  async refreshNow(): Promise<void> {
    if (this.watch) await this.poll(this.watch, 'snapshot');
  }

  private get kernel(): Kernel.IKernelConnection | null {
    return this.client?.sessionContext.session?.kernel ?? null;
  }

  private onChange(): void {
    if (this.kernel !== (this.watch?.kernel ?? null)) this.watchAfresh();
    else this.changed.emit();
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (DOWN.includes(status)) this.watchAfresh({ asking: false });
    else if (!this.poller) this.watchAfresh();
    else if (!this.watch?.snapshot) this.changed.emit();
  }

  /** A request made before this is lost, and another process may be at the other end now. */
  private onConnection(_: unknown, status: Kernel.ConnectionStatus): void {
    if (status === 'connected') this.watchAfresh();
    else this.changed.emit();
  }

  private watchAfresh({ asking } = { asking: true }): void {
    this.watch?.dispose();
    this.poller?.dispose();
    const watch = this.kernel && new KernelWatch(this.kernel, this.widget);
    this.watch = watch;
    // A poller of its own, so that a kernel that hangs does not hold up the next.
    this.poller = watch && asking ? new Poller(() => this.poll(watch, this.demand())) : null;
    this.changed.emit();
  }

  private async poll(watch: KernelWatch, demand: Demand): Promise<void> {
    if ((await watch.refresh(demand)) && watch === this.watch) this.changed.emit();
  }
}
