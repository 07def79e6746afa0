/** Why a worker died: the cause, the input and the line, with the stack folded below them. */

import type { Worker } from '../protocol';
import { copyButton } from './copy';
import { element, setNote, setShown, setText } from './dom';

export class CrashReport {
  private readonly cause = element('p', 'crash-cause');
  private readonly input = element('code', 'crash-input');
  private readonly line = element('p', 'crash-line');
  private readonly source = element('code', 'crash-source');
  private readonly whole = element('pre', 'report');
  private readonly copy = copyButton(this.whole, () => this.whole.textContent);
  readonly node = element(
    'div',
    'crash',
    this.cause,
    this.input,
    this.line,
    this.source,
    element(
      'div',
      'crash-stack',
      element('details', '', element('summary', '', 'Stack'), this.whole),
      this.copy,
    ),
  );

  constructor() {
    this.whole.tabIndex = 0;
    this.copy.title = 'Copy the whole report';
  }

  update(worker: Worker | undefined): void {
    const report = worker?.report ?? '';
    setShown(this.node, report !== '');
    const crash = worker?.crash;
    setText(this.cause, crash?.cause ?? report.split('\n', 1).join());
    setNote(this.input, crash?.input ?? '');
    setNote(this.line, crash?.line ?? '');
    setNote(this.source, crash?.source ?? '');
    setText(this.whole, report);
  }
}
