/** Jobs and workers in order: what runs first, and what has finished folded away below it. */

import type { Job, Snapshot, Worker } from '../protocol';
import type { Controls } from './controls';
import { button, element, Rows, setShown, setText } from './dom';
import { activeCrashes, integer, isAlive, isRunning } from './format';
import { type Group, GroupRow } from './groups';
import { History } from './history';
import { type JobItem, JobRow } from './jobs';
import type { Context } from './workers';

const FINISHED_SHOWN = 3;

/** The job to show a worker under. One that is idle while its pool works belongs there too. */
function jobOf(worker: Worker, jobs: Job[]): Job | undefined {
  const own = jobs.find(({ id }) => id === worker.job);
  const ofGroup = jobs.filter(({ group }) => group === worker.group);
  if (!isAlive(worker)) return own ?? ofGroup.at(-1);
  return own && isRunning(own) ? own : ofGroup.find((job) => isRunning(job) && !job.in_kernel);
}

export class Work {
  private readonly context: Context;
  private readonly jobs = new Rows<JobItem>(
    element('div', 'jobs'),
    ({ job }) => String(job.id),
    () => new JobRow(this.context),
  );
  private readonly groups = new Rows<Group>(
    element('div', 'groups'),
    ({ name }) => name,
    () => new GroupRow(this.context),
  );
  private readonly more = button('link', '', () => {
    this.showsAll = !this.showsAll;
    if (this.snapshot) this.update(this.snapshot);
  });
  readonly node = element('div', 'work-list', this.jobs.node, this.more, this.groups.node);
  private snapshot: Snapshot | null = null;
  private showsAll = false;

  constructor(controls: Controls) {
    this.context = { controls, history: new History(), reported: new Set() };
  }

  update(snapshot: Snapshot): void {
    this.snapshot = snapshot;
    this.context.history.record(snapshot);
    this.context.reported = new Set(activeCrashes(snapshot).values());
    const items = new Map<Job | undefined, JobItem>(
      snapshot.jobs.map((job) => [job, { job, workers: [], now: snapshot.time }]),
    );
    const groups = new Map<string, Group>();
    for (const worker of snapshot.workers) {
      const item = items.get(jobOf(worker, snapshot.jobs));
      const group = groups.get(worker.group) ?? { name: worker.group, workers: [] };
      (item ?? group).workers.push(worker);
      if (!item) groups.set(group.name, group);
    }

    const running = [...items.values()].filter(({ job }) => isRunning(job));
    const finished = [...items.values()].filter(({ job }) => !isRunning(job)).reverse();
    const earlier = finished.length - FINISHED_SHOWN;
    this.jobs.update([
      ...running,
      ...finished.slice(0, this.showsAll ? undefined : FINISHED_SHOWN),
    ]);
    setShown(this.more, earlier > 0);
    setText(this.more, this.showsAll ? 'Hide earlier jobs' : `Show ${integer(earlier)} earlier`);

    const living = (group: Group) => Number(group.workers.some(isAlive));
    this.groups.update([...groups.values()].reverse().sort((a, b) => living(b) - living(a)));
  }
}
