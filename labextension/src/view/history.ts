/** Recent readings of each worker. The kernel keeps none: the plots come from here. */

import type { Snapshot, Worker } from '../protocol';
import { isAlive } from './format';

export const PLOT_SECONDS = 20;

export interface Reading {
  time: number;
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
        cpu: worker.cpu_percent ?? 0,
        memory: worker.memory_bytes ?? 0,
      });
      readings.set(worker.id, recent);
    }
    this.readings = readings;
  }

  of(worker: Worker): Reading[] {
    return (isAlive(worker) && this.readings.get(worker.id)) || [];
  }
}
