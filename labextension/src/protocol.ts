/** What passes between a view and the kernel. The other end is mpnb/ui/commands.py. */

export type WorkerState = 'starting' | 'idle' | 'busy' | 'stalled' | 'exited' | 'crashed';
export type JobState = 'running' | 'done' | 'failed' | 'stopped';
export type Direction = 'to_worker' | 'from_worker';

export interface Crash {
  cause: string;
  input: string | null;
  line: string | null;
  source: string | null;
  stack: string;
  finding: number | null;
}

export interface Worker {
  id: number;
  pid: number;
  /** Its machine, if it is on a cluster. */
  host: string | null;
  name: string;
  kind: string;
  group: string;
  cell: number | null;
  job: number | null;
  state: WorkerState;
  at_breakpoint: boolean;
  task: string | null;
  sample: string | null;
  input: string | null;
  item: string | null;
  busy_seconds: number | null;
  item_seconds: number | null;
  tasks_done: number;
  cpu_percent: number;
  memory_bytes: number;
  gpu_memory_bytes: number | null;
  exit_code: number | null;
  ending: string | null;
  report: string | null;
  crash: Crash | null;
}

export interface Span {
  start: number;
  end: number | null;
  count: number;
  failed: boolean;
  input: string | null;
}

export interface Strip {
  worker: number | null;
  name: string;
  spans: Span[];
}

export interface SlowSample {
  sample: string;
  seconds: number;
}

export interface Job {
  id: number;
  kind: string;
  group: string;
  cell: number | null;
  function: string;
  unit: 'items' | 'batches';
  state: JobState;
  in_kernel: boolean;
  done: number;
  restored: number;
  failed: number;
  total: number | null;
  rate: number | null;
  eta_seconds: number | null;
  waiting_share: number | null;
  started: number;
  ended: number | null;
  strips: Strip[];
  slowest: SlowSample[];
}

export interface Tensor {
  path: string;
  owner: string;
  shape: number[];
  dtype: string;
  bytes: number;
  count: number;
  direction: Direction;
  source_device: string;
  target_device: string;
  transport: string;
}

export interface CutTensors {
  owner: string;
  direction: Direction;
  count: number;
  bytes: number;
}

export interface Finding {
  id: number;
  code: string;
  message: string;
  fix: string;
  time: number;
  active: boolean;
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
  jobs: Job[];
  tensors: Tensor[];
  tensors_cut: CutTensors[];
  findings: Finding[];
  helpers: Helper[];
  reusable_bytes: number;
  left_running: string[];
}

export interface Count {
  /** A crash counts only while its finding is active. */
  states: Partial<Record<WorkerState, number>>;
  /** Those that are running. */
  jobs: Job[];
  single_process: boolean;
  /** Seconds, by the kernel's clock, if it tells. */
  time?: number;
}

export interface Results {
  status: Snapshot;
  count: Count;
  single_process: null;
  stacks: string;
  stop: number;
  /** False if the cell had ended. */
  stop_cell: boolean;
  /** False if the worker had moved on. */
  fail_item: boolean;
  dismiss: null;
}

export type Request =
  | { command: 'status' | 'count' | 'stacks' | 'stop' }
  | { command: 'single_process'; on: boolean }
  | { command: 'stop_cell'; job: number }
  | { command: 'fail_item'; worker: number; item: string }
  | { command: 'dismiss'; findings: number[] };

export type Reply = { result: unknown } | { error: string; unloaded?: true };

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
