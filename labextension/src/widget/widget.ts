/** The dashboard in a cell's output: an anywidget module. The other end is mpnb/ui/widget.py. */

import type { Kernel } from '@jupyterlab/services';
import { NotLoaded, sendOnControlChannel } from '../control-channel';
import { Poller } from '../poller';
import type { Reply, Request, Snapshot } from '../protocol';
import { Dashboard } from '../view/dashboard';
import { element } from '../view/dom';
import { CommChannel, type Model } from './comm-channel';

// A feed sends twice a second.
const SILENT_FEED_MS = 2000;

class LiveDashboard {
  readonly node = element('div', 'widget');
  private readonly dashboard = new Dashboard({
    send: (request) => this.send(request),
    refresh: () => this.poller.hurry(),
    isWatched: () => this.onScreen,
    isConnected: () => this.kernel && this.kernel.connectionStatus === 'connected',
  });
  private readonly poller = new Poller(() => this.poll());
  private readonly observer = new IntersectionObserver((entries) => {
    this.onScreen = entries.at(-1)?.isIntersecting ?? false;
    this.poller.hurry();
  });
  private readonly kernel: Kernel.IKernelConnection | null;
  private comm: CommChannel | null = null;
  private onScreen = false;
  private introduced = false;
  private unloaded = false;
  /** While the comm is in use, when to try the control channel again. */
  private retryAt = 0;

  constructor(private readonly model: Model) {
    const kernel = model.widget_manager?.kernel;
    const usable = kernel?.sendControlMessage && kernel.statusChanged;
    this.kernel = usable ? (kernel as Kernel.IKernelConnection) : null;
    this.kernel?.statusChanged.connect(this.onKernelStatus, this);
    this.kernel?.disposed.connect(this.onKernelGone, this);
    // Keeps JupyterLab's one-letter shortcuts from acting on what is typed here.
    this.node.dataset.lmSuppressShortcuts = 'true';
    this.node.append(this.dashboard.node);
    this.dashboard.update(model.get('_snapshot') as Snapshot);
    // A page exported with widget state never gets another.
    this.dashboard.freeze('It is not connected to a kernel.');
    this.observer.observe(this.node);
    if (!this.kernel) this.useComm();
  }

  dispose(): void {
    this.disconnect();
    this.dashboard.dispose();
  }

  private disconnect(): void {
    this.kernel?.statusChanged.disconnect(this.onKernelStatus, this);
    this.kernel?.disposed.disconnect(this.onKernelGone, this);
    this.observer.disconnect();
    this.poller.dispose();
    this.comm?.dispose();
  }

  private useComm(): CommChannel {
    this.retryAt = performance.now() + SILENT_FEED_MS;
    this.comm ??= new CommChannel(this.model, (reply) => {
      // Loading mpnb again brings the control channel back.
      const reloaded = this.unloaded && 'result' in reply;
      this.retryAt = reloaded ? 0 : this.retryAt && performance.now() + SILENT_FEED_MS;
      this.show(reply);
    });
    return this.comm;
  }

  private async send(request: Request): Promise<Reply> {
    if (this.kernel) {
      const widget = this.model.get('_key') as string;
      try {
        const reply = await sendOnControlChannel(this.kernel, { ...request, widget });
        this.comm?.dispose();
        this.comm = null;
        return reply;
      } catch (error) {
        if (!(error instanceof NotLoaded)) throw error;
      }
    }
    const comm = this.useComm();
    // Its own feed brings the snapshots, and a request would wait for the running cell.
    if (request.command === 'status') throw new NotLoaded();
    return comm.send(request);
  }

  private async poll(): Promise<void> {
    // The first request is made even off screen: it tells the kernel to stop pushing.
    if (this.introduced && !this.onScreen) return;
    if (this.kernel?.connectionStatus !== 'connected') return;
    if (this.comm && performance.now() < this.retryAt) return;
    this.introduced = true;
    // With no answer, the dashboard shows how old its snapshot is.
    const reply = await this.send({ command: 'status' }).catch(() => null);
    if (reply) this.show(reply);
  }

  private show(reply: Reply): void {
    this.unloaded = 'unloaded' in reply;
    if ('result' in reply) this.dashboard.update(reply.result as Snapshot);
    else if (reply.unloaded) this.dashboard.freeze(reply.error);
    else this.dashboard.showFailure(reply.error);
  }

  private onKernelStatus(_: unknown, status: Kernel.Status): void {
    if (['restarting', 'autorestarting', 'dead'].includes(status)) this.onKernelGone();
  }

  private onKernelGone(): void {
    this.disconnect();
    this.dashboard.freeze('Its kernel has ended. Load mpnb and run %mpnb for a live view.');
  }
}

export default {
  render({ model, el }: { model: Model; el: HTMLElement }): () => void {
    const live = new LiveDashboard(model);
    el.append(live.node);
    return () => live.dispose();
  },
};
