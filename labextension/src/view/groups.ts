/** The workers of a pool or loader that belong to no job on show, and bare processes. */

import type { Worker } from '../protocol';
import { element, type Row, Section, setNote, setText } from './dom';
import { isAlive, joined, plural } from './format';
import { type Context, entryOf, WorkerList } from './workers';

export interface Group {
  name: string;
  workers: Worker[];
}

export class GroupRow implements Row<Group> {
  private readonly list: WorkerList;
  private readonly ended = element('p', 'footnote');
  private readonly section: Section;
  readonly node: HTMLElement;

  constructor(context: Context) {
    this.list = new WorkerList(context);
    this.section = new Section('', this.list.node, this.ended);
    this.node = this.section.node;
    this.node.classList.add('mpnb-group');
  }

  update({ name, workers }: Group): void {
    const cell = workers.findLast((worker) => worker.cell !== null)?.cell;
    const alive = workers.filter(isAlive).length;
    const endings = new Set(workers.map((w) => (w.state === 'exited' ? w.ending : w.state)));
    const ending = (endings.size === 1 && [...endings][0]) || 'ended';
    setText(this.section.title, joined(name, cell !== undefined && `cell ${cell}`));
    setText(this.section.detail, alive ? plural(alive, 'worker') : ending);
    this.section.suggestOpen(alive > 0);

    // Workers that were replaced would bury those that run.
    const shown = alive ? workers.filter((worker) => worker.state !== 'exited') : workers;
    const left = workers.length - shown.length;
    this.list.update(shown.map(entryOf));
    setNote(this.ended, left ? `and ${plural(left, 'worker')} that exited` : '');
  }
}
