import { ILayoutRestorer, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IStatusBar } from '@jupyterlab/statusbar';
import { addCommands, SHOW } from './commands';
import type { Demand } from './kernel-watch';
import { WorkersModel } from './model';
import { WorkersPanel } from './panel';
import { WorkerCount } from './status-item';

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'mpnb:workers',
  description: 'Shows the worker processes of the active notebook.',
  autoStart: true,
  // Notebook 7 has pages without each of these.
  optional: [INotebookTracker, ICommandPalette, IStatusBar, ILayoutRestorer],
  activate(
    app,
    notebooks: INotebookTracker | null,
    palette: ICommandPalette | null,
    statusBar: IStatusBar | null,
    restorer: ILayoutRestorer | null,
  ) {
    if (!notebooks) return;
    const demand = (): Demand => {
      if (panel.isVisible) return 'snapshot';
      return count.isVisible ? 'count' : 'nothing';
    };
    const model = new WorkersModel(notebooks, demand);
    const panel = new WorkersPanel(model);
    const count = new WorkerCount(model, () => app.commands.execute(SHOW));
    app.shell.add(panel, 'left', { rank: 250 });
    restorer?.add(panel, panel.id);
    statusBar?.registerStatusItem('mpnb:count', { item: count, align: 'left', rank: 3 });
    addCommands(app, palette, model, panel);
  },
};

export default plugin;
