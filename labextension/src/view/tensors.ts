/** Tensors that were sent between the kernel and its workers, grouped by owner. */

import type { CutTensors, Snapshot, Tensor } from '../protocol';
import { element, type Row, Rows, Section, setNote, setShown, setText } from './dom';
import { bytes, integer, joined, plural } from './format';

const FILTER_FROM_ROWS = 10;
const FOLDED_FROM_ROWS = 6;

const TRANSPORTS: Record<string, string> = {
  copy: 'copy',
  shared_memory: 'shared memory',
  cuda_ipc: 'CUDA IPC',
  host_copy: 'host copy',
};

function route({ source_device, target_device, transport }: Tensor): string {
  return `${source_device} → ${transport === 'host_copy' ? 'host → ' : ''}${target_device}`;
}

function manner({ direction, transport }: Tensor): string {
  return joined(direction.replace('_', ' '), TRANSPORTS[transport] ?? transport);
}

function layout({ dtype, shape }: Tensor): string {
  return `${dtype.replace(/^torch\./, '')}[${shape.join(', ')}]`;
}

function onDevice(tensor: Tensor): number {
  return Number(tensor.source_device !== 'cpu' || tensor.target_device !== 'cpu');
}

/** So that what is typed need not have the row's own arrows, spaces and case. */
function plain(text: string): string {
  return text.toLowerCase().replaceAll('->', '→').replaceAll(/[\s_]/g, '').replaceAll('"', "'");
}

/** A path as `state_dict` spells it: `layers[0]` and `layers['0']` become `layers.0`. */
function dotted(path: string): string {
  return path.replaceAll(/\[['"]?([^\]'"]*)['"]?\]/g, '.$1');
}

/** Whether a row has every word of `filter`, in its own terms or in those of `mpnb.status()`. */
function matcher(filter: string): (tensor: Tensor) => boolean {
  const words = filter
    .replaceAll(/(?<!\S)torch\./g, '')
    .split(/\s+/)
    .map(plain)
    .filter(Boolean);
  return (tensor) => {
    if (words.length === 0) return true;
    const texts = [
      tensor.path,
      dotted(tensor.path),
      layout(tensor),
      route(tensor),
      manner(tensor),
    ].map(plain);
    return words.every((word) => texts.some((text) => text.includes(word)));
  };
}

function sum<Item>(items: Item[], of: (item: Item) => number): number {
  return items.reduce((total, item) => total + of(item), 0);
}

class TensorRow implements Row<Tensor> {
  private readonly path = element('span', 'tensor-path');
  private readonly layout = element('span', 'tensor-layout');
  private readonly size = element('span', 'tensor-size');
  private readonly route = element('span', 'tensor-route');
  private readonly manner = element('span', 'tensor-manner');
  readonly node = element(
    'li',
    'tensor',
    this.path,
    element('span', 'tensor-line', this.layout, this.size),
    element('span', 'tensor-line', this.route, this.manner),
  );

  update(tensor: Tensor): void {
    setText(this.path, tensor.path);
    setText(this.layout, layout(tensor));
    setText(
      this.size,
      joined(bytes(tensor.bytes), tensor.count > 1 && `${integer(tensor.count)} times`),
    );
    setText(this.route, route(tensor));
    setText(this.manner, manner(tensor));
  }
}

interface Owner {
  name: string;
  tensors: Tensor[];
  cut: CutTensors[];
  filtered: boolean;
}

class OwnerRow implements Row<Owner> {
  private readonly rows = new Rows<Tensor>(
    element('ul', 'list'),
    (tensor) => joined(tensor.path, layout(tensor), route(tensor), manner(tensor)),
    () => new TensorRow(),
  );
  private readonly cut = element('span', 'tensors-cut');
  private readonly section = new Section('', this.rows.node);
  readonly node = this.section.node;
  private tensors: Tensor[] = [];

  constructor() {
    this.node.classList.add('mpnb-owner');
    this.section.heading.append(this.cut);
    this.node.addEventListener('toggle', () => this.updateRows());
  }

  update({ name, tensors, cut, filtered }: Owner): void {
    this.tensors = tensors;
    const devices = new Set(tensors.flatMap((each) => [each.source_device, each.target_device]));
    devices.delete('cpu');
    const size = bytes(sum(tensors, (tensor) => tensor.bytes));
    setText(this.section.title, name);
    setText(this.section.detail, joined(plural(tensors.length, 'tensor'), size, ...devices));
    setShown(this.section.detail, tensors.length > 0);
    const count = integer(sum(cut, (each) => each.count));
    const note = `${count} more sent (${bytes(sum(cut, (each) => each.bytes))}), not listed`;
    setNote(this.cut, cut.length ? note : '');
    this.section.suggestOpen(filtered || tensors.length < FOLDED_FROM_ROWS);
    this.updateRows();
  }

  private updateRows(): void {
    this.rows.update(this.node.open ? this.tensors : []);
  }
}

export class Tensors {
  private readonly filter = element('input', 'filter');
  private readonly owners = new Rows<Owner>(
    element('div', 'owners'),
    (owner) => owner.name,
    () => new OwnerRow(),
  );
  private readonly note = element('p', 'footnote');
  private readonly section = new Section('Tensors', this.filter, this.owners.node, this.note);
  readonly node = this.section.node;
  private snapshot: Snapshot | null = null;

  constructor() {
    this.node.classList.add('mpnb-tensors');
    this.filter.type = 'search';
    this.filter.placeholder = 'Filter by path, type or device';
    this.filter.ariaLabel = 'Filter tensors';
    this.filter.addEventListener('input', () => this.snapshot && this.update(this.snapshot));
  }

  update(snapshot: Snapshot): void {
    this.snapshot = snapshot;
    const { tensors, tensors_cut } = snapshot;
    const filtered = this.filter.value.trim() !== '';
    const shown = tensors.filter(matcher(this.filter.value));
    const owners = new Map<string, Owner>();
    const ownerOf = ({ owner: name }: Tensor | CutTensors) => {
      const owner = owners.get(name) ?? { name, tensors: [], cut: [], filtered };
      owners.set(name, owner);
      return owner;
    };
    for (const tensor of shown.toSorted((a, b) => onDevice(b) - onDevice(a))) {
      ownerOf(tensor).tensors.push(tensor);
    }
    if (!filtered) for (const cut of tensors_cut) ownerOf(cut).cut.push(cut);
    this.owners.update([...owners.values()]);

    const total = integer(tensors.length);
    const unlisted = sum(tensors_cut, (cut) => cut.count);
    const notes = [
      shown.length === 0 && 'No tensor matches.',
      filtered && unlisted > 0 && `${integer(unlisted)} more are not listed, so were not searched.`,
    ];
    setShown(this.node, tensors.length > 0);
    setShown(this.filter, tensors.length >= FILTER_FROM_ROWS || filtered);
    setText(this.section.detail, filtered ? `${integer(shown.length)} of ${total}` : total);
    setNote(this.note, notes.filter(Boolean).join(' '));
  }
}
