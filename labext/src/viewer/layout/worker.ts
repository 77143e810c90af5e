/** Runs Graphviz away from the page's thread. */
import { Graphviz, type Format } from '@hpcc-js/wasm-graphviz';
import type { Reply } from './engine';

// Graphviz has this format, though the wrapper's types leave it out.
const POSITIONS_ONLY = 'json0' as Format;

onmessage = async ({ data: dot }: MessageEvent<string>) => {
  let reply: Reply;
  try {
    reply = { json: (await Graphviz.load()).layout(dot, POSITIONS_ONLY, 'dot') };
  } catch (error) {
    reply = { error: error instanceof Error ? error.message : String(error) };
  }
  postMessage(reply);
};
