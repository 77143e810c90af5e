/**
 * The report format, version 1. Python decides everything in it; the viewer only draws it.
 *
 * Tables refer to each other by index. A field marked `?` is left out when it is empty or false.
 */

/** A sentence with CommonMark code spans (any run of backticks as the fence) and no other markup. */
export type Prose = string;

export type FindingKind = 'error' | 'silent' | 'related' | 'latent';

export interface Report {
  schema: 1;
  versions: { gradwatch: string; torch: string; python: string };
  /** `stopped`: `--break` raised at a write. `incomplete`: no alarm, but the recording has a hole. */
  status: 'error' | 'silent' | 'related' | 'stopped' | 'incomplete' | 'clean';
  headline: Prose;
  summary: Prose;
  /** What was not recorded or was left out. */
  notices: Prose[];
  findings: Finding[];
  sources: Source[];
  sites: Site[];
  /** Each stack is a list of sites, outermost first. */
  stacks: number[][];
  /** In the order of creation, so a node's inputs come before it. */
  nodes: GraphNode[];
  /** A group comes after its parent. */
  groups: Group[];
  tensors: Tensor[];
  writes: Write[];
  operations: Operation[];
  backwards: Backward[];
  steps: Step[];
  /** The backward pass to open on. With none, all nodes are drawn. */
  opening_backward?: number;
}

export interface Source {
  kind: 'cell' | 'file';
  /** `In [3]`, or a short path. */
  label: string;
  /** Files only: absolute. */
  path?: string;
  cell_id?: string;
  /** Cells only: the whole text as the editor showed it when it ran. */
  text?: string;
}

export interface Site {
  /** As the editor numbers it, from 1. */
  line: number;
  /** That line's text, with its indentation. */
  code: string;
  source: number;
  function?: string;
  /** The expression within `code`: start and end, counted in code points. */
  span?: [number, number];
  /** Installed code, not the user's own. */
  library?: boolean;
}

export interface GraphNode {
  /** `ReluBackward0` */
  name: string;
  /** The forward name: `relu`. */
  op: string;
  /** The nodes that made its inputs. */
  inputs?: number[];
  /** How many more inputs were left out of a large report. */
  cut_inputs?: number;
  /** The user's name for its result, or for the leaf. */
  label?: string;
  /** An `AccumulateGrad` node. It is folded into each op that uses it. */
  leaf?: boolean;
  site?: number;
  stack?: number;
  /** The innermost group that holds it. */
  group?: number;
  shape?: number[];
  dtype?: string;
  saved?: Saved[];
  /** The step that made it. */
  step: number;
}

export interface Saved {
  /** PyTorch's name for it within the node: `result`, `weight`. */
  slot: string;
  tensor: number;
  version: number;
  /** The step whose write made it stale. */
  stale_at?: number;
  /** The steps at which a backward pass asked for it. */
  read_at?: number[];
  /** With `--values`: the tensor as saved, and as last found if that differs. Printed text. */
  values?: string;
  found_values?: string;
}

export interface Group {
  /** `module`: one call of a module. `repeat`: like blocks or loop steps. `run`: adjacent nodes. */
  kind: 'module' | 'repeat' | 'run';
  /** `net.1` */
  label: string;
  /** `Block · 3 nodes`, `12 × Block · 480 nodes` */
  detail: string;
  parent?: number;
  /** Unfolded when the viewer opens. */
  open?: boolean;
}

/** A block of memory with every alias of it: one lane of the version history. */
export interface Tensor {
  /** Plain text: `known`, `judge.2.weight`, `result of relu`. */
  name: string;
  /** The module call that made it: `net.1`. */
  within?: string;
  shape: number[];
  dtype: string;
  device: string;
  /** The last version seen. */
  version: number;
  aliases?: { name: string; op: string; site?: number }[];
}

export interface Write {
  tensor: number;
  operation: number;
  step: number;
  /** Equal when the write went past the version counter. */
  before: number;
  after: number;
  /** The node that the write added to the graph. */
  node?: number;
}

/** One in-place operation in the source, with every time that it ran to the same effect. */
export interface Operation {
  /** As the user would name it: `opt.step()`, `add_`. */
  label: string;
  /** PyTorch's name for what wrote: `addcdiv_`. */
  op: string;
  site?: number;
  stack?: number;
  /** The true number of runs; `writes` keeps only the recent ones. */
  count: number;
  harmless: boolean;
  /** `nothing had saved it` */
  verdict: Prose;
}

export interface Backward {
  /** `loss.backward()` */
  label: string;
  site?: number;
  stack?: number;
  /** How many passes started from this line. The report keeps the last, and those with a finding. */
  count: number;
  /** Its graph is all that these reach through `inputs`. */
  roots: number[];
  /** The node that raised. */
  failed_at?: number;
}

/** One beat of the replay: a source line going forward, a write, or a part of a backward pass. */
export interface Step {
  phase: 'forward' | 'write' | 'backward';
  text: Prose;
  /** The text without the diagnosis, where `text` gives it away. */
  neutral_text?: Prose;
  site?: number;
  backward?: number;
  /** The nodes that backward runs in this step. */
  visits?: number[];
  /** Backward stops here, at the last of `visits`. */
  fails?: boolean;
}

/** One of the numbered places in a finding's story. */
export interface Place {
  /** 1 is blue, 2 is red and 3 is purple, everywhere. */
  number: 1 | 2 | 3;
  role: 'saved' | 'write' | 'backward';
  /** `Saved`, shown in bold before `text`. */
  title: string;
  /** `at version 0` */
  text: Prose;
  site: Site | null;
  /** For a write that was not observed: the first and last line of its window. */
  between?: [Site, Site];
  stack?: number;
  step?: number;
}

export interface Finding {
  kind: FindingKind;
  /** A note to keep folded away. All other findings are shown in full. */
  quiet?: boolean;
  /** `--break` raised at its write. */
  stopped?: boolean;
  /** The word for its kind: `Error`, `Silent wrong gradient`, `Next error`. */
  kind_label: string;
  /** The key of its section in docs/causes.md. */
  cause: string;
  count: number;
  headline: Prose;
  /** What follows `kind_label` under the headline. */
  summary: Prose;
  /** PyTorch's own message. */
  message?: string;
  /** Draw these, in order. A related error may have fewer than three. */
  places: Place[];
  /** `id` is null when no node is involved, as for an in-place op on a leaf. */
  node: { name: string; id: number | null };
  saved: { site: Site | null; version: number | null; slot?: string; values?: string; found_values?: string };
  writes: FindingWrite[];
  backward: { site: Site | null; id: number | null };
  tensor: number | null;
  /** The other stale nodes and tensors that the same lines account for. */
  also: { node: number; tensor: number }[];
  /** The words on the fault's part of the graph. */
  captions: { node: string; writer: string; writer_detail: string; tensor: string; saves: string; writes: string };
  explanation: Prose[];
  /** How the written tensor comes to share memory with the saved one, base first. */
  alias_chain: { text: Prose; site: Site | null }[];
  /** What looks guilty and is not. */
  innocent: Prose[];
  /** Popular remedies, and why each fails here. */
  warnings: { remedy: Prose; why: Prose }[];
  /** Best first. */
  fixes: Fix[];
}

export interface FindingWrite {
  op: string;
  label: string;
  site: Site | null;
  between: [Site, Site] | null;
  before: number | null;
  after: number | null;
  /** Null for a writer outside the graph, which the picture draws as a box of its own. */
  node: number | null;
}

export interface Fix {
  title: Prose;
  /** What it does to the result. */
  effect: Prose;
  keeps_result: boolean;
  /** Whole lines, all in one source. `old` may span lines, and has no final newline. */
  edits: { source: number; line: number; old: string; new: string }[];
  /** Code that illustrates a fix which has no edits. */
  sketch?: string;
}
