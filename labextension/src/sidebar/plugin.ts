import { ILayoutRestorer, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { IConsoleTracker } from '@jupyterlab/console';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { IStatusBar } from '@jupyterlab/statusbar';
import { Clients } from './clients';
import { addCommands, SHOW } from './commands';
import type { Demand } from './kernel-watch';
import { WorkersModel } from './model';
import { addOutputRenderer } from './output';
import { WorkersPanel } from './panel';
import { WorkerCount } from './status-item';

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'mpnb:workers',
  description: 'Shows the worker processes of the active notebook or console.',
  autoStart: true,
  // Notebook 7 has pages without each of these.
  optional: [
    INotebookTracker,
    IConsoleTracker,
    IRenderMimeRegistry,
    ICommandPalette,
    IStatusBar,
    ILayoutRestorer,
  ],
  activate(
    app,
    notebooks: INotebookTracker | null,
    consoles: IConsoleTracker | null,
    rendermime: IRenderMimeRegistry | null,
    palette: ICommandPalette | null,
    statusBar: IStatusBar | null,
    restorer: ILayoutRestorer | null,
  ) {
    if (!notebooks && !consoles) return;
    const demand = (): Demand => {
      if (panel.isVisible) return 'snapshot';
      return count.isVisible ? 'count' : 'nothing';
    };
    const model = new WorkersModel(demand);
    const panel = new WorkersPanel(model);
    const count = new WorkerCount(model, () => app.commands.execute(SHOW));
    const clients = new Clients(app.shell, notebooks, consoles);
    clients.onActive((client) => model.follow(client));
    if (rendermime) addOutputRenderer(rendermime, clients);
    app.shell.add(panel, 'left', { rank: 250 });
    restorer?.add(panel, panel.id);
    statusBar?.registerStatusItem('mpnb:count', { item: count, align: 'left', rank: 3 });
    addCommands(app, palette, model, panel);
  },
};

export default plugin;
