/** Why there is no snapshot to show. */

import type { WorkersModel } from './model';

export type Absence = [title: string, reason: string];

/** Null if there is one. */
export function absenceIn({ client, watch }: WorkersModel): Absence | null {
  if (!client) return ['No notebook or console', 'Open one to see its workers.'];
  const status = client.sessionContext.kernelDisplayStatus;
  if (status === 'dead' || watch?.kernel.status === 'dead') {
    return ['The kernel has ended', 'Restart it, or choose another.'];
  }
  if (status === 'restarting' || status === 'autorestarting') {
    return ['The kernel is restarting', 'Its workers have ended with it.'];
  }
  if (status === 'terminating') return ['The kernel is shutting down', 'Its workers end with it.'];
  if (!watch) {
    return status === 'initializing'
      ? ['The kernel is starting', 'It has no workers yet.']
      : ['No kernel', 'Choose a Python kernel.'];
  }
  if (watch.presence === 'not python') {
    return ['Not a Python kernel', 'mpnb works in IPython kernels.'];
  }
  if (watch.presence === 'not loaded') {
    return ['mpnb is not loaded', 'Load it now, or put %load_ext mpnb in the first cell.'];
  }
  if (watch.snapshot) return null;
  if (watch.failure) return ['mpnb cannot read its workers', watch.failure];
  if (status === 'disconnected') {
    return ['Not connected to the kernel', 'Check that the Jupyter server is running.'];
  }
  return status === 'connecting'
    ? ['Connecting to the kernel', 'The server has not answered yet.']
    : ['Waiting for the kernel', 'It has not answered yet.'];
}
