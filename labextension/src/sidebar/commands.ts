/** The sidebar's controls, for the command palette and for keyboard shortcuts. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { type ICommandPalette, showErrorMessage } from '@jupyterlab/apputils';
import { ask, type Request } from '../protocol';
import type { Controls } from '../view/controls';
import { messageOf } from '../view/format';
import type { WorkersModel } from './model';
import type { WorkersPanel } from './panel';

export const SHOW = 'mpnb:show';

function showFailure(error: unknown): void {
  void showErrorMessage('mpnb could not do that', messageOf(error));
}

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

  /**
   * The panel is opened first, since it shows what came of a command. If it has no controls because
   * the kernel gave no snapshot, `bare` is sent instead: a way out must work when things go wrong.
   */
  const pressing = (press: (controls: Controls) => Promise<void>, bare?: () => Request) => ({
    isEnabled: () => ['loaded', 'unknown'].includes(model.watch?.presence ?? ''),
    execute: async () => {
      show();
      const { watch } = model;
      await model.refreshNow();
      // The user may have gone to another kernel's tab meanwhile.
      if (!watch || watch.kernel !== model.watch?.kernel) return;
      if (panel.content.controls) await press(panel.content.controls);
      else if (bare) await ask(watch.send, bare()).catch(showFailure);
    },
  });

  add(SHOW, { label: 'Show Workers', execute: show });
  add('mpnb:load', {
    label: 'Load mpnb',
    isEnabled: () => ['not loaded', 'unknown'].includes(model.watch?.presence ?? ''),
    execute: () =>
      model.watch?.load().catch((error) => showErrorMessage('Cannot load mpnb', messageOf(error))),
  });
  const isSingle = () => model.watch?.count?.single_process ?? false;
  add('mpnb:single-process', {
    label: 'Single Process',
    isToggled: isSingle,
    ...pressing(
      (controls) => controls.toggleSingleProcess(),
      () => ({ command: 'single_process', on: !isSingle() }),
    ),
  });
  add('mpnb:stacks', {
    label: 'Show Worker Stacks',
    ...pressing((controls) => controls.showStacks()),
  });
  add('mpnb:stop', {
    label: 'Stop Workers',
    ...pressing(
      (controls) => controls.stopWorkers(),
      () => ({ command: 'stop' }),
    ),
  });
}
