/** One job: how far it is, and under it what each of its workers has been doing. */

import type { Job, JobState, SlowSample, Worker } from '../protocol';
import { Bar } from './bar';
import {
  button,
  element,
  type Row,
  Rows,
  Section,
  setAttribute,
  setNote,
  setShown,
  setText,
} from './dom';
import {
  exactDuration,
  failures,
  isAlive,
  isBackground,
  isRunning,
  joined,
  plural,
  progress,
  rate,
  restored,
  runningFor,
  secondsRun,
  timeLeft,
} from './format';
import { periodOf, usualSeconds } from './strip';
import { type Context, type Entry, entryOf, WorkerList } from './workers';

// With `maxtasksperchild` there is one for every few items.
const MOST_ENDED_WORKERS = 8;
const ENDINGS: Record<JobState, string> = {
  running: '',
  done: 'done in',
  failed: 'failed after',
  stopped: 'stopped after',
};

export interface JobItem {
  job: Job;
  /** Those that are shown here, and nowhere else. */
  workers: Worker[];
  now: number;
}

function pace(job: Job, now: number): string {
  if (!isRunning(job)) return `${ENDINGS[job.state]} ${exactDuration(secondsRun(job, now))}`;
  if (isBackground(job)) return runningFor(job, now);
  return joined(job.rate ? rate(job.rate) : null, timeLeft(job)) || 'running';
}

function entriesOf({ job, workers, now }: JobItem): Entry[] {
  if (isBackground(job)) return workers.map((worker) => ({ ...entryOf(worker), runsCell: true }));
  const scale = { period: periodOf(job, now), usualSeconds: usualSeconds(job) };
  const entries = new Map<number | null, Entry>();
  for (const worker of workers) {
    entries.set(worker.id, { ...entryOf(worker), strip: { spans: [], ...scale } });
  }
  for (const { worker, name, spans } of job.strips) {
    const entry = entries.get(worker) ?? { key: String(worker), name };
    entries.set(worker, { ...entry, strip: { spans, ...scale } });
  }
  return [...entries.values()];
}

function slowSampleRow(): Row<SlowSample> {
  const sample = element('span', '');
  const seconds = element('span', '');
  return {
    node: element('li', 'slow-sample', sample, seconds),
    update(slow) {
      setText(sample, slow.sample);
      setText(seconds, exactDuration(slow.seconds));
    },
  };
}

export class JobRow implements Row<JobItem> {
  private readonly bar = new Bar();
  private readonly place = element('span', 'job-place');
  private readonly inKernel = element('span', 'job-in-kernel');
  private readonly restored = element('span', 'job-restored');
  private readonly failures = element('span', 'job-failures');
  private readonly pace = element('span', 'job-pace');
  private readonly facts = element(
    'span',
    'job-facts',
    this.place,
    this.inKernel,
    this.restored,
    this.failures,
    this.pace,
  );
  private readonly waiting = element('span', 'job-waiting');
  private readonly samples = new Rows<SlowSample>(
    element('ul', 'list'),
    ({ sample }) => sample,
    slowSampleRow,
  );
  private readonly slowest = element(
    'div',
    'slowest',
    element('span', 'slowest-title', 'Slowest samples'),
    this.samples.node,
  );
  private readonly list: WorkerList;
  private readonly axis = element('p', 'footnote');
  private readonly stop: HTMLElement;
  private readonly section: Section;
  readonly node: HTMLDetailsElement;
  private item: JobItem | null = null;

  constructor(context: Context) {
    this.list = new WorkerList(context);
    this.stop = button('button', 'Stop', () => {
      if (this.item) context.controls.stopCell(this.stop, this.item.job);
    });
    this.stop.classList.add('mpnb-command', 'mpnb-job-stop');
    this.stop.title = 'End this background cell alone. It returns no variables';
    this.section = new Section('', this.slowest, this.list.node, this.axis, this.stop);
    this.section.heading.append(this.bar.node, this.facts, this.waiting);
    this.node = this.section.node;
    this.node.classList.add('mpnb-job');
    this.node.addEventListener('toggle', () => this.item && this.updateBody(this.item));
  }

  update(item: JobItem): void {
    const { job, now } = item;
    this.item = item;
    setAttribute(this.node, 'data-job-state', job.state);
    setText(this.section.title, job.function);
    setAttribute(this.section.title, 'title', `${job.function}, ${job.group}`);
    setText(this.pace, pace(job, now));
    const isCell = isBackground(job);
    setShown(this.stop, isCell && isRunning(job));
    if (isCell) {
      setAttribute(this.stop, 'aria-label', `Stop ${job.function}`);
      const notes = [this.place, this.inKernel, this.restored, this.failures, this.waiting];
      for (const node of [this.bar.node, ...notes, this.axis]) setShown(node, false);
    } else {
      this.updateProgress(job);
    }
    this.section.suggestOpen(isRunning(job));
    this.updateBody(item);
  }

  private updateProgress(job: Job): void {
    const unit = job.unit === 'items' || job.total === null ? '' : ` ${job.unit}`;
    setText(this.section.detail, progress(job) + unit);
    this.bar.update(job);
    setText(this.place, job.cell === null ? job.group : `cell ${job.cell}`);
    setNote(this.inKernel, job.in_kernel ? 'in the kernel' : '');
    setNote(this.restored, restored(job));
    setNote(this.failures, failures(job));
    const share = job.waiting_share === null ? null : Math.round(100 * job.waiting_share);
    setNote(this.waiting, share === null ? '' : `${share}% of the loop spent waiting for data`);
  }

  private updateBody(item: JobItem): void {
    if (!this.node.open) {
      this.list.update([]);
      return;
    }
    const { job, now } = item;
    setShown(this.slowest, job.slowest.length > 0);
    this.samples.update(job.slowest);
    const entries = entriesOf(item);
    const ended = entries.filter(({ worker }) => worker && !isAlive(worker) && !worker.report);
    const left = new Set(ended.slice(0, isRunning(job) ? -MOST_ENDED_WORKERS : 0));
    this.list.update(entries.filter((entry) => !left.has(entry)));
    const { start, end } = periodOf(job, now);
    const period = `Strips show ${isRunning(job) ? 'the' : 'its'} last ${exactDuration(end - start)}`;
    setText(
      this.axis,
      joined(
        job.group,
        job.strips.length > 0 && period,
        left.size > 0 && `${plural(left.size, 'more worker')} exited`,
      ),
    );
  }
}
