/** What is wrong, and what to do about it. */

import type { Finding, Snapshot, Worker } from '../protocol';
import { type Controls, dismissButton } from './controls';
import { CrashReport } from './crash';
import { button, element, type Row, Rows, Section, setNote, setShown, setText } from './dom';
import { timeOfDay } from './format';

type Item = [finding: Finding, crashed: Worker | undefined];

class FindingRow implements Row<Item> {
  private readonly code = element('span', 'finding-code');
  private readonly time = element('span', 'finding-time');
  private readonly dismiss: HTMLElement = dismissButton('this finding', () =>
    this.controls.dismiss(this.dismiss, [this.id]),
  );
  private readonly message = element('p', 'finding-message');
  private readonly frames = element('code', 'finding-frames');
  private readonly crash = new CrashReport();
  private readonly fix = element('span', '');
  readonly node = element(
    'li',
    'finding',
    element('div', 'finding-heading', this.code, this.time, this.dismiss),
    this.message,
    this.frames,
    this.crash.node,
    element('p', 'finding-fix', element('strong', '', 'Fix: '), this.fix),
  );
  private id = 0;

  constructor(private readonly controls: Controls) {}

  update([finding, crashed]: Item): void {
    this.id = finding.id;
    setText(this.code, finding.code.replaceAll('_', ' '));
    setText(this.time, timeOfDay(finding.time));
    // Indented lines are from a stack.
    const [text = '', frames = ''] = crashed ? [] : finding.message.split(/\n(?= {2})(.*)/s);
    setNote(this.message, text);
    setNote(this.frames, frames.replaceAll(/^ {2}/gm, ''));
    this.crash.update(crashed);
    setText(this.fix, finding.fix);
  }
}

/** Either the findings that are active, or those that no longer are. */
export class Findings {
  private readonly rows = new Rows<Item>(
    element('ul', 'list'),
    ([finding]) => String(finding.id),
    () => new FindingRow(this.controls),
  );
  private readonly dismissAll: HTMLElement = button('link', 'Dismiss all', () =>
    this.controls.dismiss(this.dismissAll, this.ids),
  );
  private readonly section = new Section('', this.rows.node, this.dismissAll);
  readonly node = this.section.node;
  private ids: number[] = [];

  constructor(
    private readonly controls: Controls,
    private readonly active: boolean,
  ) {
    setText(this.section.title, active ? 'Findings' : 'Past findings');
    this.node.classList.add(active ? 'mpnb-findings' : 'mpnb-past-findings');
    this.node.open = active;
    this.dismissAll.classList.add('mpnb-command');
  }

  update(snapshot: Snapshot): void {
    const findings = snapshot.findings.filter((finding) => finding.active === this.active);
    const crashed = new Map(snapshot.workers.map((worker) => [worker.crash?.finding, worker]));
    this.ids = findings.map(({ id }) => id);
    setShown(this.node, findings.length > 0);
    setShown(this.dismissAll, findings.length > 1);
    setText(this.section.detail, String(findings.length));
    this.rows.update(findings.toReversed().map((finding) => [finding, crashed.get(finding.id)]));
  }
}
