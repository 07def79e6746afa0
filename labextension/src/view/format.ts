import type { Count, Job, Snapshot, Worker, WorkerState } from '../protocol';

const numbers = new Intl.NumberFormat('en-US');

export function integer(value: number): string {
  return numbers.format(value);
}

export function plural(count: number, noun: string): string {
  return `${integer(count)} ${noun}${count === 1 ? '' : 's'}`;
}

/** The parts that are there, on one line. */
export function joined(...parts: (string | false | null | undefined)[]): string {
  return parts.filter(Boolean).join(' · ');
}

function rounded(value: number): string {
  return value < 9.95 ? value.toFixed(1) : integer(Math.round(value));
}

export function bytes(count: number): string {
  if (count < 1000) return `${count} B`;
  let value = count / 1000;
  for (const unit of ['kB', 'MB', 'GB']) {
    if (value < 999.5) return `${rounded(value)} ${unit}`;
    value /= 1000;
  }
  return `${rounded(value)} TB`;
}

export function duration(seconds: number): string {
  if (seconds < 100) return `${Math.floor(seconds)} s`;
  if (seconds < 6000) return `${Math.floor(seconds / 60)} min`;
  return `${rounded(seconds / 3600)} h`;
}

/** For what may be over in a blink. */
export function exactDuration(seconds: number): string {
  if (seconds < 0.9995) return `${rounded(1000 * seconds)} ms`;
  return seconds < 100 ? `${rounded(seconds)} s` : duration(seconds);
}

export function rate(perSecond: number): string {
  if (perSecond >= 0.5) return `${rounded(perSecond)}/s`;
  return perSecond >= 1 / 120 ? `${rounded(60 * perSecond)}/min` : `${rounded(3600 * perSecond)}/h`;
}

export function progress({ done, total }: Job): string {
  return total === null ? `${integer(done)} done` : `${integer(done)} / ${integer(total)}`;
}

export function failures({ failed }: Job): string {
  return failed ? `${integer(failed)} failed` : '';
}

export function restored(job: Job): string {
  return job.restored ? `${integer(job.restored)} restored` : '';
}

export function secondsRun({ started, ended }: Job, now: number): number {
  return Math.max(0, (ended ?? now) - started);
}

export function runningFor(job: Job, now: number): string {
  return `running for ${duration(secondsRun(job, now))}`;
}

export function timeLeft({ eta_seconds }: Job): string {
  return eta_seconds === null ? '' : `${duration(Math.max(1, Math.ceil(eta_seconds)))} left`;
}

export function timeOfDay(seconds: number): string {
  return new Date(1000 * seconds).toLocaleTimeString();
}

/** A shape for each state, so that colour is never the only sign. */
export const MARKS: Record<WorkerState, string> = {
  starting: '◌',
  idle: '○',
  busy: '●',
  stalled: '▲',
  exited: '–',
  crashed: '✕',
};

export function isAlive(worker: Worker): boolean {
  return worker.state !== 'exited' && worker.state !== 'crashed';
}

export function isRunning(job: Job): boolean {
  return job.state === 'running';
}

/** A background cell is one item, so it has no progress, rate or time left. */
export function isBackground(job: Job): boolean {
  return job.kind === 'background';
}

/** The workers whose crash is still an active finding, by that finding's id. */
export function activeCrashes({ workers, findings }: Snapshot): Map<number, Worker> {
  const active = new Set(findings.filter((finding) => finding.active).map(({ id }) => id));
  const crashes = new Map<number, Worker>();
  for (const worker of workers) {
    const id = worker.crash?.finding;
    if (worker.state === 'crashed' && id != null && active.has(id)) crashes.set(id, worker);
  }
  return crashes;
}

export function countOf(snapshot: Snapshot): Count {
  const states: Count['states'] = {};
  for (const { state } of snapshot.workers) states[state] = (states[state] ?? 0) + 1;
  states.crashed = activeCrashes(snapshot).size;
  const { jobs, single_process, time } = snapshot;
  return { states, jobs: jobs.filter(isRunning), single_process, time };
}

export function aliveIn({ states }: Count): number {
  return (states.starting ?? 0) + (states.idle ?? 0) + (states.busy ?? 0) + (states.stalled ?? 0);
}

export function headline(count: Count): string {
  const alive = aliveIn(count);
  if (alive) return plural(alive, 'worker');
  return count.single_process ? 'Single process' : 'No workers';
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
