/** The sidebar's controls, for the command palette and for keyboard shortcuts. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { type ICommandPalette, showErrorMessage } from '@jupyterlab/apputils';
import type { Controls } from '../view/controls';
import { messageOf } from '../view/format';
import type { WorkersModel } from './model';
import type { WorkersPanel } from './panel';

export const SHOW = 'mpnb:show';

export function addCommands(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  model: WorkersModel,
  panel: WorkersPanel,
): void {
  const show = () => {
    app.shell.activateById(panel.id);
    // As the palette closes, it gives the focus back to whatever had it before.
    window.setTimeout(() => panel.activate());
  };
  const add: typeof app.commands.addCommand = (command, options) => {
    palette?.addItem({ command, category: 'mpnb' });
    return app.commands.addCommand(command, options);
  };

  /** The panel is opened first, since it shows what came of a command. */
  const pressing = (press: (controls: Controls) => Promise<void>) => ({
    isEnabled: () => ['loaded', 'unknown'].includes(model.watch?.presence ?? ''),
    execute: async () => {
      show();
      const { watch } = model;
      await model.refreshNow();
      // The user may have gone to another kernel's tab meanwhile.
      if (panel.content.controls && watch === model.watch) await press(panel.content.controls);
    },
  });

  add(SHOW, { label: 'Show Workers', execute: show });
  add('mpnb:load', {
    label: 'Load mpnb',
    isEnabled: () => ['not loaded', 'unknown'].includes(model.watch?.presence ?? ''),
    execute: () =>
      model.watch?.load().catch((error) => showErrorMessage('Cannot load mpnb', messageOf(error))),
  });
  add('mpnb:single-process', {
    label: 'Single Process',
    isToggled: () => model.watch?.count?.single_process ?? false,
    ...pressing((controls) => controls.toggleSingleProcess()),
  });
  add('mpnb:stacks', {
    label: 'Show Worker Stacks',
    ...pressing((controls) => controls.showStacks()),
  });
  add('mpnb:stop', { label: 'Stop Workers', ...pressing((controls) => controls.stopWorkers()) });
}
