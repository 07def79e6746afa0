/** Tensors that crossed between the kernel and its workers. */

import type { Tensor } from '../protocol';
import { element, type Row, Rows, Section, setNote, setShown, setText } from './dom';
import { bytes, integer, joined } from './format';

const FILTER_FROM_ROWS = 10;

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

export class Tensors {
  private readonly filter = element('input', 'filter');
  private readonly rows = new Rows<Tensor>(
    element('ul', 'list'),
    (tensor) => `${tensor.direction} ${tensor.path}`,
    () => new TensorRow(),
  );
  private readonly noMatch = element('p', 'footnote');
  private readonly section = new Section('Tensors', this.filter, this.rows.node, this.noMatch);
  readonly node = this.section.node;
  private tensors: Tensor[] = [];

  constructor() {
    this.node.classList.add('mpnb-tensors');
    this.filter.type = 'search';
    this.filter.placeholder = 'Filter by path, type or device';
    this.filter.ariaLabel = 'Filter tensors';
    this.filter.addEventListener('input', () => this.update(this.tensors));
  }

  update(tensors: Tensor[]): void {
    this.tensors = tensors;
    const wanted = this.filter.value.trim().toLowerCase();
    const matches = (tensor: Tensor) =>
      [tensor.path, layout(tensor), route(tensor), manner(tensor)].some((text) =>
        text.toLowerCase().includes(wanted),
      );
    const shown = wanted ? tensors.filter(matches) : tensors;
    const total = integer(tensors.length);
    setShown(this.node, tensors.length > 0);
    setShown(this.filter, tensors.length >= FILTER_FROM_ROWS || wanted !== '');
    setText(this.section.detail, wanted ? `${integer(shown.length)} of ${total}` : total);
    setNote(this.noMatch, shown.length ? '' : 'No tensor matches.');
    this.rows.update(shown.toSorted((a, b) => onDevice(b) - onDevice(a)));
  }
}
