/** Requests that do not wait for the running cell. The other end is mpnb/ui/control.py. */

import type { Kernel, KernelMessage } from '@jupyterlab/services';
import type { Reply, Request } from './protocol';

// A reply that was lost with its websocket must not end the polling.
const GIVE_UP_MS = 20_000;

export class NotLoaded extends Error {
  override message = 'mpnb is not loaded in this kernel.';
}

/** Not `crypto.randomUUID`, which a page served over plain HTTP lacks. */
export function uniqueId(): string {
  return crypto.getRandomValues(new Uint32Array(4)).join('-');
}

export async function sendOnControlChannel(
  kernel: Kernel.IKernelConnection,
  request: Request & { widget?: string },
): Promise<Reply> {
  // Built by hand, because the widget cannot import JupyterLab's packages.
  const message = {
    channel: 'control',
    header: {
      msg_id: uniqueId(),
      msg_type: 'kernel_info_request',
      session: kernel.clientId,
      username: kernel.username,
      date: new Date().toISOString(),
      version: '5.3',
    },
    parent_header: {},
    metadata: {},
    buffers: [],
    content: { mpnb: request },
  };
  const future = kernel.sendControlMessage(
    message as unknown as KernelMessage.IControlMessage,
    true,
  );
  let timer = 0;
  try {
    // `future.done` never resolves: the kernel leaves out the "idle" that it waits for.
    const content = await new Promise<object>((resolve, reject) => {
      future.onReply = (reply) => resolve(reply.content);
      future.done.catch(() => reject(new Error('The kernel stopped before it answered.')));
      timer = window.setTimeout(() => reject(new Error('The kernel did not answer.')), GIVE_UP_MS);
    });
    if (!('mpnb' in content)) throw new NotLoaded();
    // A stopped worker's prompt is never answered, and JupyterLab would run no cell until it is.
    if (request.command === 'stop') kernel.removeInputGuard?.();
    return content.mpnb as Reply;
  } finally {
    window.clearTimeout(timer);
    future.dispose();
  }
}
