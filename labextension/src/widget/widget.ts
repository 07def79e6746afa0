/** The dashboard in a cell's output: an anywidget module. The other end is mpnb/ui/widget.py. */

import type { Kernel } from '@jupyterlab/services';
import { NotLoaded, sendOnControlChannel } from '../control-channel';
import { Poller } from '../poller';
import type { Reply, Request, Snapshot } from '../protocol';
import { Dashboard } from '../view/dashboard';
import { element } from '../view/dom';
import { emptyState } from '../view/empty-state';
import { CommChannel, type Model } from './comm-channel';

class LiveDashboard {
  readonly node = element('div', 'widget');
  private readonly dashboard = new Dashboard(
    (request) => this.send(request),
    () => this.poller.hurry(),
    () => this.onScreen,
  );
  private readonly poller = new Poller(() => this.poll());
  private readonly observer = new IntersectionObserver((entries) => {
    this.onScreen = entries.at(-1)?.isIntersecting ?? false;
    this.poller.hurry();
  });
  private readonly kernel: Kernel.IKernelConnection | null;
  private comm: CommChannel | null = null;
  private onScreen = false;
  private introduced = false;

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
    this.observer.observe(this.node);
    if (!this.kernel) this.useComm();
  }

  dispose(): void {
    this.kernel?.statusChanged.disconnect(this.onKernelStatus, this);
    this.kernel?.disposed.disconnect(this.onKernelGone, this);
    this.observer.disconnect();
    this.poller.dispose();
    this.comm?.dispose();
    this.dashboard.dispose();
  }

  private useComm(): CommChannel {
    this.poller.dispose();
    this.comm ??= new CommChannel(this.model, (reply) => this.show(reply));
    return this.comm;
  }

  private async send(request: Request): Promise<Reply> {
    if (this.kernel && !this.comm) {
      const widget = this.model.get('_key') as string;
      try {
        return await sendOnControlChannel(this.kernel, { ...request, widget });
      } catch (error) {
        if (!(error instanceof NotLoaded)) throw error;
      }
    }
    return this.useComm().send(request);
  }

  private async poll(): Promise<void> {
    // The first request is made even off screen: it tells the kernel to stop pushing.
    if (this.introduced && !this.onScreen) return;
    if (this.kernel?.connectionStatus !== 'connected') return;
    this.introduced = true;
    // With no answer, the dashboard shows how old its snapshot is.
    const reply = await this.send({ command: 'status' }).catch(() => null);
    if (reply) this.show(reply);
  }

  private show(reply: Reply): void {
    if ('error' in reply) this.dashboard.showFailure(reply.error);
    else this.dashboard.update(reply.result as Snapshot);
  }

  private onKernelStatus(_: unknown, status: Kernel.Status): void {
    if (['restarting', 'autorestarting', 'dead'].includes(status)) this.onKernelGone();
  }

  private onKernelGone(): void {
    this.dispose();
    this.node.replaceChildren(
      emptyState('This dashboard’s kernel has ended', 'Load mpnb and run %mpnb for a new one.'),
    );
  }
}

export default {
  render({ model, el }: { model: Model; el: HTMLElement }): () => void {
    const live = new LiveDashboard(model);
    el.append(live.node);
    return () => live.dispose();
  },
};
