/** What is known of mpnb in one run of one kernel, and when it is worth asking again. */

import { type Kernel, KernelMessage } from '@jupyterlab/services';
import { NotLoaded, sendOnControlChannel } from '../control-channel';
import { ask, CommandFailed, type Count, type Send, type Snapshot } from '../protocol';
import { countOf } from '../view/format';

/** Nobody opened the status bar's count, so it may take only a sliver of the kernel's time. */
function restAfterCount(tookMs: number): number {
  return Math.min(Math.max(2000, 30 * tookMs), 15_000);
}

/** The most that anything on screen needs. */
export type Demand = 'snapshot' | 'count' | 'nothing';

export class KernelWatch {
  presence: 'unknown' | 'not python' | 'not loaded' | 'loaded' = 'unknown';
  snapshot: Snapshot | null = null;
  count: Count | null = null;
  /** Why the kernel could not make a snapshot. */
  failure = '';

  private cellRunning: boolean;
  private cellEnded = false;
  private cellNamedMpnb = false;
  private countDue = 0;

  /** `widget` names a widget that the kernel need not push snapshots to. */
  constructor(
    readonly kernel: Kernel.IKernelConnection,
    private readonly widget?: string,
  ) {
    this.cellRunning = kernel.status === 'busy';
    kernel.iopubMessage.connect(this.onPublished, this);
  }

  readonly send: Send = (request) =>
    sendOnControlChannel(this.kernel, { ...request, widget: this.widget });

  /** Ask the kernel, if that could tell anything new. Returns whether it did. */
  async refresh(demand: Demand): Promise<boolean> {
    if (this.kernel.connectionStatus !== 'connected' || !this.worthAsking(demand)) return false;
    this.cellEnded = false;
    this.cellNamedMpnb &&= this.cellRunning;
    const began = performance.now();
    const wasLoaded = this.presence === 'loaded';
    try {
      if (this.presence === 'unknown' && !(await this.isPython())) {
        this.presence = 'not python';
        return true;
      }
      const snapshot = demand === 'snapshot' ? await ask(this.send, { command: 'status' }) : null;
      this.count = snapshot ? countOf(snapshot) : await ask(this.send, { command: 'count' });
      this.snapshot = snapshot ?? this.snapshot;
      this.presence = 'loaded';
      this.failure = '';
    } catch (error) {
      if (error instanceof NotLoaded) {
        this.presence = 'not loaded';
        this.snapshot = this.count = null;
      } else if (error instanceof CommandFailed) {
        this.presence = 'loaded';
        this.failure = error.message;
      } else {
        return false;
      }
    } finally {
      const now = performance.now();
      // The first answer's delay is mostly the kernel's or the page's own start.
      this.countDue = now + restAfterCount(wasLoaded ? now - began : 0);
    }
    return true;
  }

  /** Run `%load_ext mpnb`: the only code that the front end ever sends. */
  async load(): Promise<void> {
    const request = { code: '%load_ext mpnb', silent: true, stop_on_error: false };
    const { content } = await this.kernel.requestExecute(request).done;
    if (content.status === 'error') throw new Error(`${content.ename}: ${content.evalue}`);
    if (content.status !== 'ok') throw new Error('The kernel dropped the request. Try again.');
    this.cellNamedMpnb = true;
  }

  dispose(): void {
    this.kernel.iopubMessage.disconnect(this.onPublished, this);
  }

  private worthAsking(demand: Demand): boolean {
    if (demand === 'nothing' || this.presence === 'not python') return false;
    if (this.presence === 'unknown') return true;
    if (this.presence === 'not loaded') {
      // Only a cell can load mpnb. Without it the kernel says "idle" after each request, which an
      // older JupyterLab shows even in mid-cell, so a busy kernel is asked only with good reason.
      return this.cellNamedMpnb || (demand === 'snapshot' && this.cellEnded && !this.cellRunning);
    }
    if (demand === 'snapshot') return true;
    const { starting, busy, stalled } = this.count?.states ?? {};
    const working = Boolean(starting || busy || stalled || this.count?.jobs.length);
    const mayChange = this.cellRunning || this.cellEnded || working;
    return mayChange && performance.now() >= this.countDue;
  }

  private async isPython(): Promise<boolean> {
    // From the server, since `kernel.info` waits for the running cell.
    const spec = await this.kernel.spec;
    return spec === undefined || spec.language.toLowerCase().startsWith('python');
  }

  private onPublished(_: unknown, message: KernelMessage.IIOPubMessage): void {
    const parent = message.parent_header;
    if (!('msg_type' in parent) || parent.msg_type !== 'execute_request') return;
    if (KernelMessage.isExecuteInputMsg(message)) {
      this.cellNamedMpnb ||= message.content.code.includes('mpnb');
    } else if (KernelMessage.isStatusMsg(message)) {
      this.cellRunning = message.content.execution_state === 'busy';
      this.cellEnded ||= !this.cellRunning;
    }
  }
}
