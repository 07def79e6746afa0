/** Recent readings of each worker. The kernel keeps none: rates and plots come from here. */

import type { Snapshot, Worker } from '../protocol';
import { isAlive } from './format';

export const PLOT_SECONDS = 20;
const RATE_SECONDS = 5;

export interface Reading {
  time: number;
  done: number;
  cpu: number;
  memory: number;
}

export class History {
  private readings = new Map<number, Reading[]>();

  record({ time, workers }: Snapshot): void {
    const readings = new Map<number, Reading[]>();
    for (const worker of workers.filter(isAlive)) {
      const recent = this.of(worker).filter(
        (old) => old.time < time && old.time >= time - PLOT_SECONDS,
      );
      recent.push({
        time,
        done: worker.tasks_done,
        cpu: worker.cpu_percent ?? 0,
        memory: worker.memory_bytes ?? 0,
      });
      readings.set(worker.pid, recent);
    }
    this.readings = readings;
  }

  of(worker: Worker): Reading[] {
    return (isAlive(worker) && this.readings.get(worker.pid)) || [];
  }

  /** Tasks a second, lately. */
  rate(worker: Worker): number {
    const readings = this.of(worker);
    const last = readings.at(-1);
    const first = last && readings.find(({ time }) => time >= last.time - RATE_SECONDS);
    return first && first !== last ? (last.done - first.done) / (last.time - first.time) : 0;
  }
}
