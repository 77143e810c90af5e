/** The page's one layout worker, which takes one graph at a time. */
import type { Host } from '../host';

export type Reply = { json: string } | { error: string };

let worker: Worker | undefined;
let queue: Promise<unknown> = Promise.resolve();

/** Graphviz's JSON for `dot`. A request that is aborted while it waits is never run. */
export function runGraphviz(
  host: Pick<Host, 'loadEngine'>,
  dot: string,
  signal: AbortSignal,
): Promise<string> {
  const result = queue.then(async () => {
    signal.throwIfAborted();
    worker ??= start(await host.loadEngine());
    const reply = await ask(worker, dot);
    if ('json' in reply) return reply.json;
    // After a failure the WebAssembly heap can't be trusted.
    worker.terminate();
    worker = undefined;
    throw new Error(reply.error);
  });
  queue = result.catch(() => undefined);
  return result;
}

/** Starts the worker ahead of need, since unpacking Graphviz takes longer than most layouts. */
export async function warmUp(host: Pick<Host, 'loadEngine'>): Promise<void> {
  if (!worker) await runGraphviz(host, 'digraph { a -> b }', new AbortController().signal);
}

function start(source: string): Worker {
  const script = new Blob([source], { type: 'text/javascript;charset=utf-8' });
  return new Worker(URL.createObjectURL(script));
}

function ask(engine: Worker, dot: string): Promise<Reply> {
  return new Promise(resolve => {
    engine.onmessage = ({ data }: MessageEvent<Reply>) => resolve(data);
    engine.onerror = event => resolve({ error: event.message ?? event.type });
    engine.postMessage(dot);
  });
}
