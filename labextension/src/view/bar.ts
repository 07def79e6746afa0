import type { Job } from '../protocol';
import { element, setAttribute } from './dom';
import { failures, joined, progress } from './format';

/** A job's items: done, failed, and still to come. */
export class Bar {
  private readonly done = element('span', 'bar-done');
  private readonly failed = element('span', 'bar-failed');
  readonly node = element('span', 'bar', this.done, this.failed);

  constructor() {
    this.node.role = 'progressbar';
  }

  update(job: Job): void {
    const finished = job.done + job.failed;
    const total = job.total ?? (job.state === 'done' ? finished : null);
    const percent = (count: number) => (total ? (100 * count) / total : 0);
    this.done.style.width = `${percent(job.done)}%`;
    this.failed.style.width = `${percent(job.failed)}%`;
    this.failed.hidden = job.failed === 0;
    this.node.toggleAttribute('data-endless', total === null);
    this.node.ariaValueNow = total === null ? null : String(Math.floor(percent(finished)));
    setAttribute(this.node, 'aria-label', job.function);
    setAttribute(this.node, 'aria-valuetext', joined(progress(job), failures(job)));
  }
}
