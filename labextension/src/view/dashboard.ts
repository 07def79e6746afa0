/** One kernel's snapshot. The sidebar and the widget both show this. */

import type { Send, Snapshot, WorkerState } from '../protocol';
import { Controls } from './controls';
import { element, keepingFocus, mark, Rows, setAttribute, setNote, setShown, setText } from './dom';
import { emptyState } from './empty-state';
import { Findings } from './findings';
import { aliveIn, bytes, countOf, duration, headline, joined, MARKS, plural } from './format';
import { Tensors } from './tensors';
import { Work } from './work';

const STALE_SECONDS = 4;
const WORST_FIRST: WorkerState[] = ['crashed', 'stalled', 'busy', 'starting', 'idle'];

function tallyRow() {
  const shape = mark();
  const text = element('span', '');
  const node = element('span', 'tally', shape, text);
  return {
    node,
    update([state, count]: [WorkerState, number]) {
      setAttribute(node, 'data-state', state);
      setText(shape, MARKS[state]);
      setText(text, `${count} ${state}`);
    },
  };
}

/** What a dashboard needs of whoever shows it. */
export interface Link {
  send: Send;
  /** A command has made the last snapshot out of date. */
  refresh(): void;
  /** While this holds, snapshots are expected, and their absence is shown. */
  isWatched(): boolean;
  /** Null if the host does not tell. */
  isConnected(): boolean | null;
}

function whyQuiet(connected: boolean | null): string {
  if (connected === null) return 'The kernel is busy in native code, or is not connected.';
  return connected
    ? 'The kernel is not answering: native code may be holding its GIL.'
    : 'The connection to the kernel is lost.';
}

export class Dashboard {
  readonly node: HTMLElement;
  readonly controls: Controls;
  private readonly headline = element('strong', 'headline');
  private readonly tallies = new Rows<[WorkerState, number]>(
    element('span', 'tallies'),
    ([state]) => state,
    tallyRow,
  );
  private readonly stale = element('p', 'warning');
  private readonly findings: Findings[];
  private readonly noWorkers = emptyState(
    'Nothing started yet',
    'Run a cell that uses a Pool, a Process, a ProcessPoolExecutor or a DataLoader with workers. ' +
      'Those started before mpnb was loaded are not shown.',
  );
  private readonly inKernel = emptyState(
    'Single process is on',
    'New work runs in the kernel. Turn it off to use workers.',
  );
  private readonly work: Work;
  private readonly tensors = new Tensors();
  private readonly footer = element('p', 'footer');
  private readonly clock = window.setInterval(() => this.tick(), 1000);
  private quietSeconds = 0;
  private failure = '';
  private snapshot: Snapshot | null = null;

  constructor(private readonly link: Link) {
    this.controls = new Controls(link.send, link.refresh);
    const active = new Findings(this.controls, true);
    const past = new Findings(this.controls, false);
    this.findings = [active, past];
    this.work = new Work(this.controls);
    this.stale.role = 'status';
    setShown(this.stale, false);
    const summary = element('div', 'summary', this.headline, this.tallies.node);
    this.node = element(
      'div',
      'dashboard',
      element('div', 'top', summary, this.stale, this.controls.node),
      element(
        'div',
        'body',
        active.node,
        this.noWorkers,
        this.inKernel,
        this.work.node,
        this.tensors.node,
        past.node,
        this.footer,
      ),
    );
    this.node.tabIndex = -1;
  }

  update(snapshot: Snapshot): void {
    if (snapshot === this.snapshot) return;
    this.snapshot = snapshot;
    this.quietSeconds = 0;
    this.showFailure('');
    this.node.toggleAttribute('data-frozen', false);
    keepingFocus(this.node, () => this.render(snapshot));
  }

  /** Until the next update, show the last one as a record of its time, with nothing to press. */
  freeze(reason: string): void {
    const taken = new Date(1000 * (this.snapshot?.time ?? 0)).toLocaleString();
    this.showFailure(`Snapshot taken ${taken}. ${reason}`);
    keepingFocus(this.node, () => this.node.toggleAttribute('data-frozen', true));
  }

  private render(snapshot: Snapshot): void {
    const count = countOf(snapshot);
    setText(this.headline, headline(count));
    const tallies = WORST_FIRST.map((state): [WorkerState, number] => [
      state,
      count.states[state] ?? 0,
    ]);
    this.tallies.update(tallies.filter(([, workers]) => workers > 0));
    this.controls.update(snapshot);
    for (const findings of this.findings) findings.update(snapshot);
    const { single_process, workers, jobs } = snapshot;
    setShown(this.noWorkers, !single_process && workers.length + jobs.length === 0);
    setShown(this.inKernel, single_process && aliveIn(count) + count.jobs.length === 0);
    this.work.update(snapshot);
    this.tensors.update(snapshot);

    const { helpers } = snapshot;
    const memory = helpers.reduce((sum, helper) => sum + (helper.memory_bytes ?? 0), 0);
    const helping = helpers.length > 0 && `${plural(helpers.length, 'helper')}, ${bytes(memory)}`;
    setText(this.footer, joined(`mpnb ${snapshot.version}`, snapshot.start_method, helping));
    setAttribute(
      this.footer,
      'title',
      helpers.map(({ role, pid }) => `${role}, pid ${pid}`).join('\n'),
    );
  }

  /** Say why there is no newer snapshot. */
  showFailure(reason: string): void {
    this.failure = reason;
    setNote(this.stale, reason);
  }

  dispose(): void {
    window.clearInterval(this.clock);
    this.node.remove();
  }

  private tick(): void {
    this.quietSeconds = this.link.isWatched() && !document.hidden ? this.quietSeconds + 1 : 0;
    if (this.quietSeconds < STALE_SECONDS || this.failure) return;
    const reason = whyQuiet(this.link.isConnected());
    setNote(this.stale, `No update for ${duration(this.quietSeconds)}. ${reason}`);
  }
}
