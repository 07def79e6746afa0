/** A worker's row, under its job or under its pool or loader. */

import type { Span, Worker } from '../protocol';
import type { Controls } from './controls';
import { CrashReport } from './crash';
import {
  button,
  element,
  mark,
  type Row,
  Rows,
  setAttribute,
  setNote,
  setShown,
  setText,
} from './dom';
import { bytes, duration, isAlive, MARKS } from './format';
import type { History } from './history';
import { Plot } from './plot';
import { type Period, Timeline } from './strip';

// Less than this on one item is ordinary work, and its count would only flicker.
const LONG_ITEM_SECONDS = 2;
// An item that has taken this many times the usual may be stuck, though it uses the CPU.
const STRAGGLING = 3;
// The same for an item that has taken this long, while none has finished to show what is usual.
const FIRST_ITEM_SECONDS = 60;
// So many characters at the end of an input stay in sight, as they tell it from the others.
const TAIL = 14;

/** What every row needs of the dashboard. */
export interface Context {
  controls: Controls;
  history: History;
  /** Workers whose report stands among the active findings. */
  reported: Set<Worker>;
}

export interface Entry {
  key: string;
  name: string;
  /** None for the kernel, and for a worker that is shown elsewhere or no longer remembered. */
  worker?: Worker;
  strip?: { spans: Span[]; period: Period; usualSeconds: number };
  /** It runs a background cell, which its job names and can stop. */
  runsCell?: boolean;
}

export function entryOf(worker: Worker): Entry {
  return { key: String(worker.id), name: worker.name, worker };
}

function secondsOnLongItem(worker: Worker): number {
  const seconds = (isAlive(worker) && (worker.item_seconds ?? worker.busy_seconds)) || 0;
  return seconds < LONG_ITEM_SECONDS ? 0 : seconds;
}

function stateText(worker: Worker): string {
  if (worker.state === 'exited') return worker.ending ?? 'exited';
  if (worker.at_breakpoint) return 'at a breakpoint';
  const seconds = secondsOnLongItem(worker);
  return seconds ? `${worker.state} ${duration(seconds)}` : worker.state;
}

function isStuck(worker: Worker, usualSeconds: number): boolean {
  const patience = usualSeconds ? STRAGGLING * usualSeconds : FIRST_ITEM_SECONDS;
  if (worker.at_breakpoint) return false;
  return worker.state === 'stalled' || secondsOnLongItem(worker) > patience;
}

class WorkerRow implements Row<Entry> {
  private readonly mark = mark();
  private readonly name = element('span', 'worker-name');
  private readonly state = element('span', 'worker-state');
  private readonly taskHead = element('span', 'task-head');
  private readonly taskTail = element('span', 'task-tail');
  private readonly task = element('span', 'worker-task', this.taskHead, this.taskTail);
  private readonly hint = element('span', 'worker-hint');
  private readonly fail: HTMLElement = button('button', 'Fail item', () => {
    if (this.worker) this.context.controls.failItem(this.fail, this.worker);
  });
  private readonly work = element('span', 'work', this.task, this.fail);
  private readonly timeline = new Timeline();
  private readonly cpu = new Plot('CPU', 'cpu', 100);
  private readonly memory = new Plot('RAM', 'memory', 1e6);
  private readonly gpu = element('span', 'worker-gpu');
  private readonly usage = element('span', 'usage', this.cpu.node, this.memory.node, this.gpu);
  private readonly crash = new CrashReport();
  readonly node = element(
    'li',
    'worker',
    this.mark,
    this.name,
    this.state,
    this.work,
    this.hint,
    this.timeline.node,
    this.usage,
    this.crash.node,
  );
  private worker: Worker | undefined;

  constructor(private readonly context: Context) {
    this.fail.classList.add('mpnb-command');
    this.fail.title = 'End this worker and fail only its item. The other items go on';
  }

  update({ name, worker, strip, runsCell }: Entry): void {
    this.worker = worker;
    setAttribute(this.node, 'data-state', worker?.state ?? '');
    setText(this.mark, worker ? MARKS[worker.state] : '');
    const label = worker?.host ? `${name} on ${worker.host}` : name;
    setText(this.name, label);
    setAttribute(this.name, 'title', worker ? `${label}, pid ${worker.pid}` : label);
    setText(this.state, worker ? stateText(worker) : '');
    setShown(this.timeline.node, strip !== undefined);
    if (strip) this.timeline.update(strip.spans, strip.period);
    this.crash.update(worker && !this.context.reported.has(worker) ? worker : undefined);

    const alive = worker !== undefined && isAlive(worker);
    const task = worker
      ? (worker.input ?? (strip || worker.state === 'idle' ? null : worker.task))
      : strip?.spans.find(({ end }) => end === null)?.input;
    const characters = [...(task ?? '')];
    setText(this.taskHead, characters.slice(0, -TAIL).join(''));
    setText(this.taskTail, characters.slice(-TAIL).join(''));
    const hint = 'Its prompt is in the running cell. If no cell is running, run %mpnb debug.';
    setNote(this.hint, worker?.at_breakpoint ? hint : '');
    setAttribute(this.task, 'title', task ?? '');
    // A living worker keeps the line, so that rows do not jump between items.
    setShown(this.work, !runsCell && (Boolean(task) || (alive && strip !== undefined)));
    const stuck = alive && worker.item !== null && isStuck(worker, strip?.usualSeconds ?? 0);
    setShown(this.fail, stuck && !runsCell);

    setShown(this.usage, alive);
    if (!alive) return;
    const readings = this.context.history.of(worker);
    this.cpu.update(readings, `${Math.round(worker.cpu_percent ?? 0)}%`);
    this.memory.update(readings, bytes(worker.memory_bytes ?? 0));
    setNote(this.gpu, worker.gpu_memory_bytes ? `GPU ${bytes(worker.gpu_memory_bytes)}` : '');
  }
}

/** Stalled workers come first, and those that have ended last. */
function rank({ worker }: Entry): number {
  if (!worker) return 2;
  return worker.state === 'stalled' ? 0 : isAlive(worker) ? 1 : 2;
}

export class WorkerList {
  private readonly rows = new Rows<Entry>(
    element('ul', 'list'),
    ({ key }) => key,
    () => new WorkerRow(this.context),
  );
  readonly node = this.rows.node;

  constructor(private readonly context: Context) {}

  update(entries: Entry[]): void {
    this.rows.update(entries.toSorted((a, b) => rank(a) - rank(b)));
  }
}
