import type { Count, Snapshot, Worker, WorkerState } from '../protocol';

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

export function progress(done: number, perSecond: number): string {
  return joined(`${integer(done)} done`, perSecond > 0 && `${rounded(perSecond)}/s`);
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

export function countOf(snapshot: Snapshot): Count {
  const states: Count['states'] = {};
  for (const { state } of snapshot.workers) states[state] = (states[state] ?? 0) + 1;
  return { states, single_process: snapshot.single_process };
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
