import type { NotebookPanel } from '@jupyterlab/notebook';

/** Runs code in a notebook's kernel, outside any cell. Throws its error, if it has one. */
export async function runSilently({ sessionContext }: NotebookPanel, code: string): Promise<void> {
  // Waiting when there is no need would let a quick Shift+Enter reach the kernel first.
  if (!sessionContext.session?.kernel) await sessionContext.ready;
  const request = sessionContext.session?.kernel?.requestExecute({
    code,
    silent: true,
    stop_on_error: false,
  });
  const reply = (await request?.done)?.content;
  if (reply?.status === 'error') throw new Error(`${reply.ename}: ${reply.evalue}`);
}
