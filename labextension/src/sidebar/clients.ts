/** The notebooks and consoles that are open. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { ConsolePanel, IConsoleTracker } from '@jupyterlab/console';
import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import type { IRenderMimeRegistry } from '@jupyterlab/rendermime';

export type Client = NotebookPanel | ConsolePanel;

function rendermimeOf(client: Client): IRenderMimeRegistry {
  return 'console' in client ? client.console.rendermime : client.content.rendermime;
}

export class Clients {
  constructor(
    private readonly shell: JupyterFrontEnd.IShell,
    private readonly notebooks: INotebookTracker | null,
    private readonly consoles: IConsoleTracker | null,
  ) {}

  /** Tell `listener` the active one. Under a tab that has no kernel, the last one stays. */
  onActive(listener: (client: Client | null) => void): void {
    let last: Client | null = null;
    const tell = () => {
      const fallbacks = [last, this.notebooks?.currentWidget, this.consoles?.currentWidget];
      last =
        this.find((client) => client === this.shell.currentWidget) ??
        fallbacks.find((client) => client && !client.isDisposed) ??
        null;
      listener(last);
    };
    // A tracker is silent when the user comes back to its own current widget.
    this.shell.currentChanged?.connect(tell);
    this.notebooks?.currentChanged.connect(tell);
    this.consoles?.currentChanged.connect(tell);
    tell();
  }

  /** The one whose outputs are drawn with `resolver`, which is all that a renderer is told. */
  drawingWith(resolver: object | null): Client | undefined {
    return this.find((client) => rendermimeOf(client).resolver === resolver);
  }

  private find(test: (client: Client) => boolean): Client | undefined {
    const isIt = (client: Client) => !client.isDisposed && test(client);
    return this.notebooks?.find(isIt) ?? this.consoles?.find(isIt);
  }
}
