const INTERVAL_MS = 300;

/** Calls `poll` a few times a second while the page is shown, and never twice at once. */
export class Poller {
  private timer = 0;
  private polling = false;
  private again = false;
  private disposed = false;

  constructor(private readonly poll: () => Promise<void>) {
    this.schedule(0);
  }

  /** Do not wait out the interval. */
  hurry(): void {
    if (this.polling) this.again = true;
    else this.schedule(0);
  }

  dispose(): void {
    this.disposed = true;
    window.clearTimeout(this.timer);
  }

  private schedule(delay: number): void {
    window.clearTimeout(this.timer);
    if (!this.disposed) this.timer = window.setTimeout(() => this.run(), delay);
  }

  private async run(): Promise<void> {
    this.polling = true;
    this.again = false;
    const started = performance.now();
    try {
      if (!document.hidden) await this.poll();
    } finally {
      this.polling = false;
      // A kernel that is slow to answer is left alone for longer, within reason.
      const rest = Math.min(Math.max(INTERVAL_MS, 2 * (performance.now() - started)), 2000);
      this.schedule(this.again ? 0 : rest);
    }
  }
}
