/** The widget's own messages, for hosts with no control channel. They wait for the running cell. */

import type { Kernel } from '@jupyterlab/services';
import { uniqueId } from '../control-channel';
import type { Reply, Request } from '../protocol';

// mpnb/ui/feed.py stops sending six seconds after a renewal.
const RENEW_MS = 4000;

type Message = { feed: Reply } | ({ id: string } & Reply);

/** What is used of anywidget's model. */
export interface Model {
  get(name: string): unknown;
  send(content: unknown): void;
  on(event: 'msg:custom', listener: (message: Message) => void): void;
  off(event: 'msg:custom', listener: (message: Message) => void): void;
  widget_manager?: { kernel?: Partial<Kernel.IKernelConnection> | null };
}

export class CommChannel {
  private readonly waiting = new Map<string, (reply: Reply) => void>();
  private readonly timer = window.setInterval(() => this.renew(), RENEW_MS);
  private renewing = false;

  constructor(
    private readonly model: Model,
    private readonly onStatus: (reply: Reply) => void,
  ) {
    model.on('msg:custom', this.receive);
    this.renew();
  }

  send(request: Request & { watch?: true }): Promise<Reply> {
    // Every view of a widget hears every reply.
    const id = uniqueId();
    return new Promise((resolve) => {
      this.waiting.set(id, resolve);
      this.model.send({ id, ...request });
    });
  }

  dispose(): void {
    window.clearInterval(this.timer);
    this.model.off('msg:custom', this.receive);
  }

  /** One at a time, or an hour's cell would end with hundreds in its queue. */
  private async renew(): Promise<void> {
    if (this.renewing) return;
    this.renewing = true;
    this.onStatus(await this.send({ command: 'status', watch: true }));
    this.renewing = false;
  }

  private readonly receive = (message: Message): void => {
    if ('feed' in message) {
      this.onStatus(message.feed);
    } else {
      this.waiting.get(message.id)?.(message);
      this.waiting.delete(message.id);
    }
  };
}
