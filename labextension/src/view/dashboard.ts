/** One kernel's snapshot. The sidebar and the widget both show this. */

import type { Send, Snapshot, WorkerState } from '../protocol';
import { Controls } from './controls';
import { element, Rows, setAttribute, setNote, setShown, setText } from './dom';
import { emptyState } from './empty-state';
import { Findings } from './findings';
import { aliveIn, bytes, countOf, duration, headline, joined, MARKS, plural } from './format';
import { Tensors } from './tensors';
import { WorkerGroups } from './workers';

const STALE_SECONDS = 4;
const WORST_FIRST: WorkerState[] = ['crashed', 'stalled', 'busy', 'starting', 'idle'];

function tallyRow() {
  const mark = element('span', 'mark');
  const text = element('span', '');
  const node = element('span', 'tally', mark, text);
  mark.ariaHidden = 'true';
  return {
    node,
    update([state, count]: [WorkerState, number]) {
      setAttribute(node, 'data-state', state);
      setText(mark, MARKS[state]);
      setText(text, `${count} ${state}`);
    },
  };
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
  private readonly findings = new Findings();
  private readonly noWorkers = emptyState(
    'Nothing started yet',
    'Run a cell that uses a Pool, a Process, a ProcessPoolExecutor or a DataLoader with workers.',
  );
  private readonly inKernel = emptyState(
    'Work runs in the kernel',
    'Turn off Single process to use workers again.',
  );
  private readonly groups = new WorkerGroups();
  private readonly tensors = new Tensors();
  private readonly footer = element('p', 'footer');
  private readonly clock = window.setInterval(() => this.tick(), 1000);
  private quietSeconds = 0;
  private failure = '';
  private firstTime: number | null = null;
  private lastTime = 0;

  /** While `watched` holds, snapshots are expected, and their absence is shown. */
  constructor(
    send: Send,
    refresh: () => void,
    private readonly watched: () => boolean,
  ) {
    this.controls = new Controls(send, refresh);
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
        this.findings.node,
        this.noWorkers,
        this.inKernel,
        this.groups.node,
        this.tensors.node,
        this.footer,
      ),
    );
  }

  update(snapshot: Snapshot): void {
    this.quietSeconds = 0;
    this.firstTime ??= snapshot.time;
    this.lastTime = snapshot.time;
    this.showFailure('');
    const count = countOf(snapshot);
    setText(this.headline, headline(count));
    const tallies = WORST_FIRST.map((state): [WorkerState, number] => [
      state,
      count.states[state] ?? 0,
    ]);
    this.tallies.update(tallies.filter(([, workers]) => workers > 0));
    this.controls.update(snapshot);
    this.findings.update(snapshot.findings);
    setShown(this.noWorkers, !snapshot.single_process && snapshot.workers.length === 0);
    setShown(this.inKernel, snapshot.single_process && aliveIn(count) === 0);
    this.groups.update(snapshot);
    this.tensors.update(snapshot.tensors);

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
    this.quietSeconds = this.watched() && !document.hidden ? this.quietSeconds + 1 : 0;
    if (this.quietSeconds < STALE_SECONDS || this.failure) return;
    // A page exported with widget state has one snapshot, and never gets another.
    const note =
      this.firstTime === this.lastTime
        ? `As of ${new Date(1000 * this.lastTime).toLocaleString()}. No kernel has answered since.`
        : `No update for ${duration(this.quietSeconds)}. ` +
          'The kernel is busy in native code, or is not connected.';
    setNote(this.stale, note);
  }
}
