/** The switch and the buttons, with what came of pressing them. */

import {
  ask,
  type Job,
  type Request,
  type Results,
  type Send,
  type Snapshot,
  type Worker,
} from '../protocol';
import { copyButton } from './copy';
import { button, element, setAttribute, setEnabled, setNote, setShown, setText } from './dom';
import { activeCrashes, isAlive, messageOf, plural } from './format';

const PATIENCE_MS = 2500;
const OUTCOME_MS = 6000;

const WAITING =
  'The kernel has not answered yet. If a cell is running, press Interrupt: ' +
  'the command is carried out as soon as the kernel is free.';
const AFTER_CRASH = 'A worker crashed. In a single process, the same code would crash the kernel.';

export function dismissButton(what: string, onClick: () => void): HTMLButtonElement {
  const node = button('dismiss', '×', onClick);
  node.classList.add('mpnb-command');
  node.title = node.ariaLabel = `Dismiss ${what}`;
  return node;
}

export class Controls {
  private readonly toggle = button('switch', 'Single process', () => this.toggleSingleProcess());
  private readonly stacksButton = button('button', 'Stacks', () => this.showStacks());
  private readonly stopButton = button('button', 'Stop workers', () => this.stopWorkers());
  private readonly endWarning: HTMLElement = dismissButton('the warning', () =>
    this.dismiss(this.endWarning, this.crashes),
  );
  private readonly crashWarning = element('p', 'warning', this.endWarning, AFTER_CRASH);
  private readonly leftRunning = element('p', 'warning');
  private readonly outcome = element('p', 'outcome');
  private readonly stacksTitle = element('span', '');
  private readonly stacksText = element('pre', 'report');
  private readonly stacks = element(
    'div',
    'stacks',
    element(
      'div',
      'stacks-heading',
      this.stacksTitle,
      copyButton(this.stacksText, () => this.stacksText.textContent),
      button('button', 'Close', () => this.closeStacks()),
    ),
    this.stacksText,
  );
  readonly node = element(
    'div',
    'controls',
    element(
      'div',
      'actions',
      this.toggle,
      element('span', 'buttons', this.stacksButton, this.stopButton),
    ),
    this.crashWarning,
    this.leftRunning,
    this.outcome,
    this.stacks,
  );
  private on = false;
  private crashes: number[] = [];
  private outcomeTimer = 0;

  /** `changed` is called when a command has made the last snapshot out of date. */
  constructor(
    private readonly send: Send,
    private readonly changed: () => void,
  ) {
    this.node.classList.add('mpnb-command');
    this.toggle.role = 'switch';
    this.toggle.title = 'Do the work in the kernel, including work that has already begun';
    this.stacksButton.title = 'Show where every worker is now';
    this.stopButton.title = 'End all workers. A cell that waits for them gets an error';
    this.outcome.role = 'status';
    this.stacksText.tabIndex = 0;
    setShown(this.outcome, false);
    setShown(this.stacks, false);
  }

  update(snapshot: Snapshot): void {
    this.on = snapshot.single_process;
    setAttribute(this.toggle, 'aria-checked', String(this.on));
    const anyAlive = snapshot.workers.some(isAlive);
    setEnabled(this.stacksButton, anyAlive);
    setEnabled(this.stopButton, anyAlive);
    this.crashes = [...activeCrashes(snapshot).keys()];
    setShown(this.crashWarning, this.crashes.length > 0);
    setNote(this.leftRunning, snapshot.left_running.join('\n'));
  }

  toggleSingleProcess(): Promise<void> {
    return this.run(this.toggle, { command: 'single_process', on: !this.on }, () => {});
  }

  showStacks(): Promise<void> {
    return this.run(this.stacksButton, { command: 'stacks' }, (text) => {
      setText(this.stacksTitle, `Stacks at ${new Date().toLocaleTimeString()}`);
      setText(this.stacksText, text);
      setShown(this.stacks, true);
    });
  }

  stopWorkers(): Promise<void> {
    return this.run(this.stopButton, { command: 'stop' }, (count) =>
      this.sayBriefly(`Stopped ${plural(count, 'worker')}.`),
    );
  }

  stopCell(control: HTMLElement, job: Job): Promise<void> {
    return this.run(control, { command: 'stop_cell', job: job.id }, (stopped) =>
      this.sayBriefly(stopped ? `Stopped ${job.function}.` : 'That cell had already ended.'),
    );
  }

  /** The request names the item, so that a late click cannot fail the worker's next one. */
  async failItem(control: HTMLElement, { id, item, input }: Worker): Promise<void> {
    if (item === null) return;
    await this.run(control, { command: 'fail_item', worker: id, item }, (failed) =>
      this.sayBriefly(failed ? `Failed ${input ?? 'the item'}.` : 'That item had already ended.'),
    );
  }

  dismiss(control: HTMLElement, findings: number[]): Promise<void> {
    return this.run(control, { command: 'dismiss', findings }, () => {});
  }

  private closeStacks(): void {
    setShown(this.stacks, false);
    this.stacksButton.focus();
  }

  private say(text: string): void {
    window.clearTimeout(this.outcomeTimer);
    setNote(this.outcome, text);
  }

  private sayBriefly(text: string): void {
    this.say(text);
    this.outcomeTimer = window.setTimeout(() => this.say(''), OUTCOME_MS);
  }

  private async run<const R extends Request>(
    control: HTMLElement,
    request: R,
    show: (result: Results[R['command']]) => void,
  ): Promise<void> {
    // Impatient clicks must not queue up, to be carried out on the next cell's workers.
    if (control.ariaBusy === 'true') return;
    control.ariaBusy = 'true';
    this.say('');
    const patience = window.setTimeout(() => this.say(WAITING), PATIENCE_MS);
    try {
      const result = await ask(this.send, request);
      this.say('');
      show(result);
    } catch (error) {
      this.say(messageOf(error));
    } finally {
      window.clearTimeout(patience);
      control.ariaBusy = 'false';
      this.changed();
    }
  }
}
