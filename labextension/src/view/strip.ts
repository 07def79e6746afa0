/** One worker's recent items over time. A long block is a straggler, and a gap is idleness. */

import type { Job, Span } from '../protocol';
import { element, setAttribute, svg } from './dom';
import { exactDuration, joined, plural } from './format';

const WIDTH = 1000;
// As in mpnb/pools/progress.py.
const MAX_SPANS = 40;

/** The time that all of a job's strips show. */
export interface Period {
  start: number;
  end: number;
}

export function periodOf(job: Job, now: number): Period {
  const end = job.ended ?? now;
  const strips = job.strips.map(({ spans }) => spans).filter((spans) => spans.length > 0);
  const firsts = (some: Span[][]) => some.map((spans) => spans[0]?.start ?? end);
  // A full strip has lost its oldest items, and that time must not look idle.
  const full = strips.filter((spans) => spans.length >= MAX_SPANS);
  const start = full.length ? Math.max(...firsts(full)) : Math.min(...firsts(strips));
  return { start: Math.min(start, end - 0.001), end };
}

/** The median time of the job's recent items. */
export function usualSeconds(job: Job): number {
  const times = job.strips
    .flatMap(({ spans }) => spans)
    .flatMap(({ start, end, count }) => (end === null ? [] : (end - start) / count))
    .sort((a, b) => a - b);
  return times[(times.length - 1) >> 1] ?? 0;
}

function describe(span: Span, now: number): string {
  return joined(
    span.count > 1 ? plural(span.count, 'item') : span.input,
    exactDuration(Math.max(0, (span.end ?? now) - span.start)),
    span.end === null && 'running',
    span.failed && 'failed',
  );
}

export class Timeline {
  private readonly done = svg('path', { class: 'mpnb-span-done' });
  private readonly running = svg('path', { class: 'mpnb-span-running' });
  private readonly failed = svg('path', { class: 'mpnb-span-failed' });
  readonly node = element('span', 'strip');
  private spans: Span[] = [];
  private period: Period = { start: 0, end: 1 };

  constructor() {
    const picture = svg('svg', { viewBox: `0 0 ${WIDTH} 10`, preserveAspectRatio: 'none' });
    picture.ariaHidden = 'true';
    picture.append(this.done, this.running, this.failed);
    this.node.append(picture);
    this.node.role = 'img';
    this.node.addEventListener('pointermove', (event) => this.explain(event));
  }

  update(spans: Span[], period: Period): void {
    this.spans = spans;
    this.period = period;
    const shown = spans.filter(({ end }) => end === null || end >= period.start);
    const scale = WIDTH / (period.end - period.start);
    const x = (time: number) => Math.min(WIDTH, Math.max(0, (time - period.start) * scale));
    // Each kind has a height of its own, so that colour is not the only sign.
    const draw = (path: SVGElement, top: number, least: number, is: (span: Span) => boolean) => {
      const blocks = shown.filter(is).map(({ start, end }) => {
        const width = Math.max(least, x(end ?? period.end) - x(start));
        const left = Math.min(x(start), WIDTH - width);
        return `M${left.toFixed(1)} ${top}h${width.toFixed(1)}V${10 - top}h-${width.toFixed(1)}z`;
      });
      setAttribute(path, 'd', blocks.join(''));
    };
    draw(this.done, 2, 1, (span) => span.end !== null && !span.failed);
    draw(this.running, 1, 1, (span) => span.end === null);
    draw(this.failed, -1, 15, (span) => span.failed);
    const count = shown.reduce((sum, span) => sum + (span.end === null ? 0 : span.count), 0);
    const label = `${plural(count, 'item')} in ${exactDuration(period.end - period.start)}`;
    setAttribute(this.node, 'aria-label', label);
  }

  private explain({ clientX }: PointerEvent): void {
    const { left, width } = this.node.getBoundingClientRect();
    const { start, end } = this.period;
    const time = start + ((end - start) * (clientX - left)) / width;
    const span = this.spans.find((each) => each.start <= time && time <= (each.end ?? end));
    setAttribute(this.node, 'title', span ? describe(span, end) : '');
  }
}
