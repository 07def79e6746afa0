/** Workers, under the pool or loader that they belong to. */

import type { Snapshot, Worker } from '../protocol';
import { element, type Row, Rows, Section, setAttribute, setNote, setShown, setText } from './dom';
import { bytes, duration, isAlive, joined, MARKS, plural, progress } from './format';
import { History } from './history';
import { Plot } from './plot';

// Less than this on one task is ordinary work, and its count would only flicker.
const LONG_TASK_SECONDS = 2;

function secondsOnLongTask(worker: Worker): number {
  const seconds = (isAlive(worker) && worker.busy_seconds) || 0;
  return seconds < LONG_TASK_SECONDS ? 0 : seconds;
}

function inTrouble(worker: Worker): boolean {
  return worker.state === 'stalled' || worker.state === 'crashed';
}

class WorkerRow implements Row<Worker> {
  private readonly mark = element('span', 'mark');
  private readonly name = element('span', 'worker-name');
  private readonly state = element('span', 'worker-state');
  private readonly task = element('span', 'worker-task');
  private readonly progress = element('span', 'worker-progress');
  private readonly cpu = new Plot('CPU', 'cpu', 100);
  private readonly memory = new Plot('RAM', 'memory', 1e6);
  private readonly gpu = element('span', 'worker-gpu');
  private readonly usage = element('span', 'usage', this.cpu.node, this.memory.node, this.gpu);
  private readonly report = element('pre', 'report');
  readonly node = element(
    'li',
    'worker',
    this.mark,
    this.name,
    this.state,
    element('span', 'work', this.task, this.progress),
    this.usage,
    this.report,
  );

  constructor(private readonly history: History) {
    this.mark.ariaHidden = 'true';
    this.report.tabIndex = 0;
  }

  update(worker: Worker): void {
    setAttribute(this.node, 'data-state', worker.state);
    setText(this.mark, MARKS[worker.state]);
    setText(this.name, worker.name);
    setAttribute(this.name, 'title', `${worker.name}, pid ${worker.pid}`);
    const seconds = secondsOnLongTask(worker);
    const code = worker.state === 'exited' && worker.exit_code ? ` (${worker.exit_code})` : '';
    setText(this.state, seconds ? `${worker.state} ${duration(seconds)}` : worker.state + code);

    const task = joined(worker.task, worker.sample !== null && `sample ${worker.sample}`);
    setText(this.task, task);
    setAttribute(this.task, 'title', task);
    setText(this.progress, progress(worker.tasks_done, this.history.rate(worker)));
    setNote(this.report, worker.report ?? '');

    setShown(this.usage, isAlive(worker));
    const readings = this.history.of(worker);
    this.cpu.update(readings, `${Math.round(worker.cpu_percent ?? 0)}%`);
    this.memory.update(readings, bytes(worker.memory_bytes ?? 0));
    setNote(this.gpu, worker.gpu_memory_bytes ? `GPU ${bytes(worker.gpu_memory_bytes)}` : '');
  }
}

interface Group {
  name: string;
  workers: Worker[];
}

class GroupRow implements Row<Group> {
  private readonly rows = new Rows<Worker>(
    element('ul', 'list'),
    (worker) => String(worker.pid),
    () => new WorkerRow(this.history),
  );
  private readonly ended = element('p', 'footnote');
  private readonly section = new Section('', this.rows.node, this.ended);
  readonly node = this.section.node;
  private wasOfInterest = true;

  constructor(private readonly history: History) {
    this.node.classList.add('mpnb-group');
  }

  update({ name, workers }: Group): void {
    const cell = workers.findLast((worker) => worker.cell !== null)?.cell;
    const done = workers.reduce((sum, worker) => sum + worker.tasks_done, 0);
    const rate = workers.reduce((sum, worker) => sum + this.history.rate(worker), 0);
    setText(this.section.title, joined(name, cell !== undefined && `cell ${cell}`));
    setText(this.section.detail, joined(!workers.some(isAlive) && 'ended', progress(done, rate)));

    // Only on a change, so that the user's own folding lasts.
    const current = workers.filter((worker) => worker.state !== 'exited');
    const ofInterest = current.length > 0;
    if (ofInterest !== this.wasOfInterest) this.node.open = ofInterest;
    this.wasOfInterest = ofInterest;

    // A loader makes new workers each epoch, and the old ones would bury them.
    const shown = ofInterest ? current : workers;
    const left = workers.length - shown.length;
    this.rows.update(shown.toSorted((a, b) => Number(inTrouble(b)) - Number(inTrouble(a))));
    setNote(this.ended, left ? `and ${plural(left, 'worker')} that exited` : '');
  }
}

export class WorkerGroups {
  private readonly history = new History();
  private readonly rows = new Rows<Group>(
    element('div', 'groups'),
    (group) => group.name,
    () => new GroupRow(this.history),
  );
  readonly node = this.rows.node;

  update(snapshot: Snapshot): void {
    this.history.record(snapshot);
    const groups = new Map<string, Group>();
    for (const worker of snapshot.workers) {
      const group = groups.get(worker.group) ?? { name: worker.group, workers: [] };
      group.workers.push(worker);
      groups.set(group.name, group);
    }
    const running = (group: Group) => Number(group.workers.some(isAlive));
    const newestFirst = [...groups.values()].reverse();
    this.rows.update(newestFirst.sort((a, b) => running(b) - running(a)));
  }
}
