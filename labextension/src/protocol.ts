/** What passes between a view and the kernel. The other end is mpnb/ui/commands.py. */

export type WorkerState = 'starting' | 'idle' | 'busy' | 'stalled' | 'exited' | 'crashed';

export interface Worker {
  pid: number;
  name: string;
  kind: string;
  group: string;
  cell: number | null;
  state: WorkerState;
  task: string | null;
  sample: string | null;
  busy_seconds: number | null;
  tasks_done: number;
  cpu_percent: number;
  memory_bytes: number;
  gpu_memory_bytes: number | null;
  exit_code: number | null;
  report: string | null;
}

export interface Tensor {
  path: string;
  shape: number[];
  dtype: string;
  bytes: number;
  count: number;
  direction: 'to_worker' | 'from_worker';
  source_device: string;
  target_device: string;
  transport: string;
}

export interface Finding {
  code: string;
  message: string;
  fix: string;
}

export interface Helper {
  pid: number;
  role: string;
  memory_bytes: number;
}

export interface Snapshot {
  version: string;
  start_method: string;
  single_process: boolean;
  /** Seconds, by the kernel's clock. */
  time: number;
  workers: Worker[];
  tensors: Tensor[];
  findings: Finding[];
  helpers: Helper[];
  reusable_bytes: number;
  left_running: string[];
}

export interface Count {
  states: Partial<Record<WorkerState, number>>;
  single_process: boolean;
}

export interface Results {
  status: Snapshot;
  count: Count;
  single_process: null;
  stacks: string;
  stop: number;
}

export type Request =
  { command: 'status' | 'count' | 'stacks' | 'stop' } | { command: 'single_process'; on: boolean };

export type Reply = { result: unknown } | { error: string };

/** A way to the kernel. */
export type Send = (request: Request) => Promise<Reply>;

/** The result of a request. Throws the kernel's error, if it gave one. */
export async function ask<const R extends Request>(
  send: Send,
  request: R,
): Promise<Results[R['command']]> {
  const reply = await send(request);
  if ('error' in reply) throw new CommandFailed(reply.error);
  return reply.result as Results[R['command']];
}

export class CommandFailed extends Error {}
