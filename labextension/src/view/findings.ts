/** What is wrong, and what to do about it. */

import type { Finding } from '../protocol';
import { element, type Row, Rows, Section, setShown, setText } from './dom';

class FindingRow implements Row<Finding> {
  private readonly code = element('div', 'finding-code');
  private readonly message = element('p', 'finding-message');
  private readonly fix = element('span', '');
  readonly node = element(
    'li',
    'finding',
    this.code,
    this.message,
    element('p', 'finding-fix', element('strong', '', 'Fix: '), this.fix),
  );

  update(finding: Finding): void {
    setText(this.code, finding.code.replaceAll('_', ' '));
    setText(this.message, finding.message);
    setText(this.fix, finding.fix);
  }
}

export class Findings {
  private readonly rows = new Rows<Finding>(
    element('ul', 'list'),
    (finding) => `${finding.code} ${finding.message}`,
    () => new FindingRow(),
  );
  private readonly section = new Section('Findings', this.rows.node);
  readonly node = this.section.node;

  constructor() {
    this.node.classList.add('mpnb-findings');
  }

  update(findings: Finding[]): void {
    setShown(this.node, findings.length > 0);
    setText(this.section.detail, String(findings.length));
    this.rows.update(findings.toReversed());
  }
}
