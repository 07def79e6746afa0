/** The running job and the count of workers, in the status bar. */

import { Widget } from '@lumino/widgets';
import { Bar } from '../view/bar';
import { button, element, setAttribute, setShown, setText } from '../view/dom';
import {
  aliveIn,
  failures,
  headline,
  isBackground,
  joined,
  plural,
  progress,
  runningFor,
  timeLeft,
} from '../view/format';
import { workersIcon } from './icon';
import type { WorkersModel } from './model';

export class WorkerCount extends Widget {
  private readonly text = element('span', 'status-count');
  private readonly function = element('span', 'status-function');
  private readonly bar = new Bar();
  private readonly progress = element('span', '');
  private readonly job = element('span', 'status-job', this.function, this.bar.node, this.progress);
  private readonly button: HTMLButtonElement;

  constructor(
    private readonly model: WorkersModel,
    onClick: () => void,
  ) {
    super();
    this.button = button('status-item', '', onClick);
    this.button.append(workersIcon.element({ tag: 'span' }), this.text, this.job);
    this.node.append(this.button);
    model.changed.connect(this.render, this);
    this.render();
  }

  private render(): void {
    const count = this.model.watch?.count;
    // The button is hidden, not the widget, whose `isVisible` then tells of the status bar itself.
    setShown(this.button, Boolean(count));
    if (!count) return;
    const { stalled, crashed } = count.states;
    const text = joined(
      headline(count),
      count.single_process && aliveIn(count) > 0 && 'single process',
      stalled ? `${stalled} stalled` : null,
      crashed ? `${crashed} crashed` : null,
    );
    setText(this.text, text);
    setAttribute(this.button, 'title', `Show the workers of ${this.model.name}`);

    // A background cell may run for hours, and must not hide the progress of other jobs.
    const job = count.jobs.find((each) => !isBackground(each)) ?? count.jobs[0];
    setShown(this.job, job !== undefined);
    if (!job) return;
    setText(this.function, job.function);
    setShown(this.bar.node, !isBackground(job));
    this.bar.update(job);
    const others = count.jobs.length - 1;
    const facts = joined(
      isBackground(job)
        ? runningFor(job, count.time ?? Date.now() / 1000)
        : joined(progress(job), failures(job), timeLeft(job)),
      job.in_kernel && 'in the kernel',
      others > 0 && plural(others, 'more job'),
    );
    setText(this.progress, facts);
  }
}
