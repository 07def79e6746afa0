/**
 * The dashboard in a cell's output. The other end is mpnb/ui/widget.py.
 *
 * An ipywidget's view needs its model, which a restart loses, and which a reloaded page cannot fetch
 * while a cell runs. This needs only the output: it is live while the kernel has mpnb, and otherwise
 * shows the table that was saved.
 */

import type { IRenderMime, IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { Widget } from '@lumino/widgets';
import { element } from '../view/dom';
import type { Clients } from './clients';
import { Content } from './content';
import { WorkersModel } from './model';

const MIME_TYPE = 'application/vnd.mpnb.dashboard+json';
// Ahead of ipywidgets' renderer, whose rank is -10.
const RANK = -20;

class DashboardOutput extends Widget implements IRenderMime.IRenderer {
  private readonly observer = new IntersectionObserver((entries) => {
    this.onScreen = entries.at(-1)?.isIntersecting ?? false;
    this.follow();
  });
  private model: WorkersModel | null = null;
  private content: Content | null = null;
  private onScreen = false;

  constructor(
    private readonly clients: Clients,
    private readonly resolver: object | null,
  ) {
    super();
    this.addClass('mpnb-widget');
    // Keeps JupyterLab's one-letter shortcuts from acting on what is typed here.
    this.node.dataset.lmSuppressShortcuts = 'true';
    this.observer.observe(this.node);
  }

  async renderModel({ data }: IRenderMime.IMimeModel): Promise<void> {
    this.release();
    const table = [data['text/plain'] ?? ''].flat().join('');
    const widget = (data[MIME_TYPE] as { widget?: string } | null)?.widget;
    // The first request is made even off screen: it tells the kernel to stop pushing.
    const isWanted = () => this.onScreen || this.model?.watch?.presence === 'unknown';
    this.model = new WorkersModel(() => (isWanted() ? 'snapshot' : 'nothing'), widget);
    this.content = new Content(
      this.model,
      () => this.onScreen,
      ([why]) => savedTable(table, why),
    );
    this.node.replaceChildren(this.content.node);
    this.follow();
  }

  override dispose(): void {
    this.observer.disconnect();
    this.release();
    super.dispose();
  }

  private follow(): void {
    this.model?.follow(this.clients.drawingWith(this.resolver) ?? null);
    this.model?.refresh();
  }

  private release(): void {
    this.content?.dispose();
    this.model?.follow(null);
  }
}

function savedTable(table: string, why: string): HTMLElement {
  const text = element('pre', 'saved-table', table);
  text.tabIndex = 0;
  return element('div', 'saved', element('p', 'footnote', `Not live · ${why}`), text);
}

export function addOutputRenderer(rendermime: IRenderMimeRegistry, clients: Clients): void {
  const createRenderer = ({ resolver }: IRenderMime.IRendererOptions) =>
    new DashboardOutput(clients, resolver);
  // Safe in an untrusted notebook: what was saved is only ever shown as text.
  rendermime.addFactory({ safe: true, mimeTypes: [MIME_TYPE], createRenderer }, RANK);
}
