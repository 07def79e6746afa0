import { element, setAttribute, setText, svg } from './dom';
import { PLOT_SECONDS, type Reading } from './history';

/** A labelled figure beside a small plot of its recent past. */
export class Plot {
  readonly node: HTMLElement;
  private readonly figure = element('span', 'plot-figure');
  private readonly area = svg('polygon');
  private readonly line = svg('polyline');

  /** `leastTop` keeps small values from filling the plot. */
  constructor(
    label: string,
    private readonly quantity: 'cpu' | 'memory',
    private readonly leastTop: number,
  ) {
    const plot = svg('svg', { viewBox: '0 0 100 100', preserveAspectRatio: 'none' });
    plot.ariaHidden = 'true';
    plot.append(this.area, this.line);
    this.node = element('span', 'plot', element('span', 'plot-label', label), plot, this.figure);
    this.node.dataset.quantity = quantity;
  }

  update(readings: Reading[], figure: string): void {
    setText(this.figure, figure);
    const now = readings.at(-1)?.time ?? 0;
    const top = 1.1 * Math.max(this.leastTop, ...readings.map((each) => each[this.quantity]));
    const x = (time: number) => (100 - (100 * (now - time)) / PLOT_SECONDS).toFixed(1);
    const y = (value: number) => Math.round(100 - (100 * value) / top);
    const points = readings.map((each) => `${x(each.time)},${y(each[this.quantity])}`).join(' ');
    setAttribute(this.line, 'points', points);
    setAttribute(this.area, 'points', `${x(readings[0]?.time ?? now)},100 ${points} 100,100`);
  }
}
