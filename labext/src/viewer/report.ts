// Generated from python/gradwatch/format/types.py by scripts/generate_format.py.

export type Prose = string;

/**
 * A gradwatch report. Any object in it may gain fields.
 *
 * `Prose` is a sentence with CommonMark code spans and no other markup.
 * The schema's keyword `indexInto` names the table that an integer points into.
 */
export interface Report {
  status: 'error' | 'silent' | 'related' | 'nan' | 'stopped' | 'incomplete' | 'clean';
  caution?: boolean;
  headline: Prose;
  summary: Prose;
  nodes: GraphNode[];
  groups: Group[];
  writes: Write[];
  operations: Operation[];
  backwards: Backward[];
  steps: Step[];
  replay_notice?: Prose;
  opening_backward?: number;
  left_out?: number;
  schema: 1;
  versions: Versions;
  /**
   * That of its sentences, such as `zh`. With none, it is English.
   */
  language?: string;
  /**
   * What was not recorded or was left out.
   */
  notices: Prose[];
  /**
   * The one that PyTorch raised comes first.
   */
  findings: Finding[];
  sources: Source[];
  sites: Site[];
  /**
   * Each stack is a list of sites, outermost first.
   */
  stacks: number[][];
  tensors: Tensor[];
  /**
   * With `--quiz`: the viewer keeps the outcome back until it is asked for.
   */
  quiz?: Quiz;
  /**
   * It has the fields that say how to show it, which the first release did not write.
   */
  annotated?: boolean;
}
/**
 * An autograd node.
 */
export interface GraphNode {
  /**
   * `ReluBackward0`
   */
  name: string;
  /**
   * The forward name: `relu`.
   */
  op: string;
  /**
   * The step that made it.
   */
  step: number;
  /**
   * The nodes that made its inputs.
   */
  inputs?: number[];
  /**
   * How many more inputs were left out of a large report.
   */
  cut_inputs?: number;
  /**
   * The user's name for its result, or for the leaf.
   */
  label?: string;
  /**
   * An `AccumulateGrad` node.
   */
  leaf?: boolean;
  site?: number;
  stack?: number;
  /**
   * The innermost group that holds it.
   */
  group?: number;
  /**
   * The module call that made it: `net.2`. A module of one node has no group.
   */
  module?: string;
  shape?: number[];
  dtype?: string;
  saved?: Saved[];
  /**
   * It may have saved tensors, but they were freed first, or it was drawn only for a cut.
   */
  saves_unseen?: boolean;
  /**
   * What its box says under its name.
   */
  note?: string;
  /**
   * A leaf that gets no box, since the ops that use it name it.
   */
  folded?: boolean;
  /**
   * A finding that is not quiet is about it.
   */
  stale?: boolean;
}
/**
 * A tensor that a node keeps for backward.
 */
export interface Saved {
  /**
   * PyTorch's name for it within the node: `result`, `weight`.
   */
  slot: string;
  tensor: number;
  version: number;
  /**
   * Its own shape, where it is a view and its tensor's is another.
   */
  shape?: number[];
  /**
   * The step whose write made it stale.
   */
  stale_at?: number;
  /**
   * The steps at which a backward pass asked for it.
   */
  read_at?: number[];
  /**
   * With `--values`: the tensor as saved, printed.
   */
  values?: string;
  /**
   * With `--values`: the tensor as it was found later, if that differs.
   */
  found_values?: string;
  /**
   * With `--values`: what its first writes made of it.
   */
  changes?: ValuesAfter[];
}
/**
 * A saved tensor's values once a step has written to it.
 */
export interface ValuesAfter {
  step: number;
  values: string;
}
/**
 * Nodes that fold into one box.
 */
export interface Group {
  /**
   * `module`: one call of a module. `repeat`: like blocks or turns. `run`: adjacent nodes.
   */
  kind: 'module' | 'repeat' | 'run';
  /**
   * `net.1`
   */
  label: string;
  /**
   * `Block · 3 nodes`, `12 × Block · 480 nodes`
   */
  detail: string;
  parent?: number;
  /**
   * Unfolded when no finding is on show.
   */
  open?: boolean;
  /**
   * A shorter label, for inside its parent's frame.
   */
  title?: string;
  /**
   * How many of its nodes were left out of a large report. `detail` says so too.
   */
  left_out?: number;
}
/**
 * One write to one tensor. Equal versions mean that it went past the counter.
 */
export interface Write {
  tensor: number;
  operation: number;
  step: number;
  before: number;
  after: number;
  /**
   * The node that the write added to the graph.
   */
  node?: number;
}
/**
 * One in-place operation in the source, with every time that it ran to the same effect.
 */
export interface Operation {
  /**
   * As the user would name it: `opt.step()`, `add_`.
   */
  label: string;
  /**
   * PyTorch's name for what wrote: `addcdiv_`.
   */
  op: string;
  site?: number;
  stack?: number;
  /**
   * The true number of runs; `writes` keeps only the recent ones.
   */
  count: number;
  /**
   * It calls a library, and `count` is that of the in-place calls which the library made.
   */
  inner?: boolean;
  /**
   * The names of what its last run wrote to, where `writes` has none of its own.
   */
  tensors?: string[];
  /**
   * No call of its own was seen: it was noticed because a saved tensor had changed.
   */
  unseen?: boolean;
  harmless: boolean;
  /**
   * `nothing had saved it`
   */
  verdict: Prose;
}
/**
 * The backward passes that started from one line.
 */
export interface Backward {
  /**
   * `loss.backward()`
   */
  label: string;
  site?: number;
  stack?: number;
  /**
   * How many there were. An earlier pass that is kept for its finding counts up to itself.
   */
  count: number;
  /**
   * Which of them this is, if the last ones were only counted.
   */
  number?: number;
  /**
   * Its graph is all that these reach through `inputs`.
   */
  roots: number[];
  /**
   * The node that raised.
   */
  failed_at?: number;
}
/**
 * One beat of the replay: a source line going forward, a write, or part of a backward pass.
 */
export interface Step {
  phase: 'forward' | 'write' | 'backward';
  text: Prose;
  /**
   * The text without the diagnosis, where `text` gives it away.
   */
  neutral_text?: Prose;
  site?: number;
  backward?: number;
  /**
   * The nodes that backward runs in this step.
   */
  visits?: number[];
  /**
   * Backward stops here, at the last of `visits`.
   */
  fails?: boolean;
}
/**
 * What made the report.
 */
export interface Versions {
  gradwatch: string;
  torch: string;
  python: string;
}
/**
 * A stale tensor, or a neighbouring autograd error.
 */
export interface Finding {
  gradient_error?: number;
  latest_gradient_error?: number;
  weights?: string[];
  rescued?: boolean;
  excuse?: 'rounding' | 'tolerated' | 'ignored';
  effect?: Prose[];
  kind: 'error' | 'silent' | 'related' | 'latent' | 'unreached' | 'nan';
  /**
   * A note to keep folded away. All other findings are shown in full.
   */
  quiet?: boolean;
  /**
   * `--break` raised at its write.
   */
  stopped?: boolean;
  /**
   * The word for its kind: `Error`, `Silent wrong gradient`, `Next error`.
   */
  kind_label: string;
  /**
   * The key of its section in docs/causes.md.
   */
  cause: string;
  /**
   * How many findings with the same lines, or the same fix, it stands for.
   */
  count: number;
  headline: Prose;
  /**
   * What follows `kind_label` under the headline.
   */
  summary: Prose;
  /**
   * PyTorch's own message.
   */
  message?: string;
  /**
   * In the order to show. A related error may have fewer than three.
   */
  places: Place[];
  node: FindingNode;
  saved: FindingSave;
  writes: FindingWrite[];
  backward: FindingBackward;
  tensor: number | null;
  also: AlsoStale[];
  mended_too?: MendedToo[];
  /**
   * The tensors whose gradient is lost or not finite, nearest to the cause first.
   */
  leaves?: number[];
  captions: Captions;
  explanation: Prose[];
  /**
   * How the written tensor comes to share memory with the saved one, base first.
   */
  alias_chain: AliasLink[];
  /**
   * What looks guilty and is not.
   */
  innocent: Prose[];
  warnings: FalseRemedy[];
  /**
   * Best first.
   */
  fixes: Fix[];
  drawing?: Drawing;
}
/**
 * One of the numbered places in a finding's story.
 */
export interface Place {
  /**
   * Its position in the story, from 1.
   */
  number: 1 | 2 | 3;
  /**
   * `saved` is blue, `write` is red and `backward` is purple, everywhere.
   */
  role: 'saved' | 'write' | 'backward';
  /**
   * `Saved`, shown in bold before `text`.
   */
  title: string;
  /**
   * `at version 0`
   */
  text: Prose;
  site: Site | null;
  /**
   * `site` is then the user's line that led there, or this line if none did.
   */
  library?: LibraryLine;
  /**
   * Innermost first, from the caller of the site's function out to where the places meet.
   */
  callers?: Site[];
  /**
   * For a write that was not observed: the first and last line of its window.
   *
   * @minItems 2
   * @maxItems 2
   */
  between?: [Site, Site];
  stack?: number;
  step?: number;
  quotes?: Quote[];
}
/**
 * A line of source.
 */
export interface Site {
  /**
   * As the editor numbers it, from 1.
   */
  line: number;
  /**
   * That line's text, with its indentation.
   */
  code: string;
  source: number;
  function?: string;
  /**
   * The expression within `code`: start and end, counted in code points.
   *
   * @minItems 2
   * @maxItems 2
   */
  span?: [number, number];
  /**
   * Installed code, not the user's own.
   */
  library?: boolean;
}
/**
 * The line of an installed package, other than PyTorch, at which a place's call was made.
 */
export interface LibraryLine {
  site: Site;
  /**
   * As it is imported: `transformers`.
   */
  package: string;
  /**
   * The module call that it ran in: `model.layers.0.mlp`.
   */
  module?: string;
}
/**
 * A line to show under a place. A very long one is cut around its expression.
 */
export interface Quote {
  /**
   * `again` is a line that wrote later. `unlisted` is one of those that is only counted.
   */
  role: 'site' | 'window' | 'library' | 'caller' | 'again' | 'unlisted';
  site: Site;
  remark?: string;
}
/**
 * The node that saved the tensor.
 */
export interface FindingNode {
  name: string;
  /**
   * Null when no node is involved, as for an in-place op on a leaf.
   */
  id: number | null;
}
/**
 * Where the tensor was saved, and as what.
 */
export interface FindingSave {
  site: Site | null;
  version: number | null;
  slot?: string;
  values?: string;
  found_values?: string;
}
/**
 * A write after the save. One that was not observed has a window in place of a site.
 */
export interface FindingWrite {
  op: string;
  label: string;
  site: Site | null;
  between: [Site, Site] | null;
  before: number | null;
  after: number | null;
  /**
   * Null for a writer outside the graph.
   */
  node: number | null;
}
/**
 * The backward pass that needed the tensor.
 */
export interface FindingBackward {
  site: Site | null;
  id: number | null;
}
/**
 * Another stale node and tensor that the same lines account for.
 */
export interface AlsoStale {
  node: number;
  tensor: number;
}
/**
 * Another pair of saving and writing lines that needs the same fix.
 */
export interface MendedToo {
  saved: Site | null;
  write: Site | null;
}
/**
 * The words on the fault's part of the graph.
 */
export interface Captions {
  node: string;
  writer: string;
  writer_detail: string;
  tensor: string;
  saves: string;
  writes: string;
}
/**
 * One step by which two tensors come to share memory.
 */
export interface AliasLink {
  text: Prose;
  site: Site | null;
}
/**
 * A popular remedy, and why it fails here.
 */
export interface FalseRemedy {
  remedy: Prose;
  why: Prose;
}
/**
 * A remedy, with edits where the change is mechanical.
 */
export interface Fix {
  title: Prose;
  /**
   * What it does to the result.
   */
  effect: Prose;
  keeps_result: boolean;
  /**
   * They don't overlap, and may be in several sources.
   */
  edits: Edit[];
  /**
   * Code that illustrates a fix which has no edits.
   */
  sketch?: string;
  /**
   * In a notebook: what makes the edits take effect, in order. The finding's cell is last.
   */
  rerun?: Rerun[];
  diff?: Diff[];
}
/**
 * Replaces whole lines. Neither text has a final newline.
 */
export interface Edit {
  source: number;
  /**
   * Where `old` starts, in the source as it ran.
   */
  line: number;
  old: string;
  /**
   * Empty if the lines are deleted.
   */
  new: string;
}
/**
 * A cell to run again after a fix's edits, or a module to reload.
 */
export interface Rerun {
  source: number;
  /**
   * Files only: its name in `sys.modules`.
   */
  module?: string;
  /**
   * Why, to follow its name: `which builds net anew`.
   */
  text: Prose;
}
/**
 * What a fix changes in one cell or file.
 */
export interface Diff {
  source: number;
  lines: DiffLine[];
}
/**
 * A line of a diff, less the indentation that all share. A `gap` stands for unchanged lines.
 */
export interface DiffLine {
  change: 'kept' | 'removed' | 'added' | 'gap';
  text: string;
  /**
   * Its number in the source as it ran, or that of the line which it replaces.
   */
  line?: number;
}
/**
 * What a finding adds to the graph.
 */
export interface Drawing {
  /**
   * The pass whose graph to draw. With none, all nodes are drawn.
   */
  backward: number | null;
  /**
   * The groups to unfold.
   */
  open: number[];
  nodes: MarkedNode[];
  tensor?: TensorBox;
  writer?: WriterBox;
  arrows: FaultArrow[];
}
/**
 * A node that has a part in the fault.
 */
export interface MarkedNode {
  node: number;
  role: 'saved' | 'write' | 'later-write';
  /**
   * In place of its own.
   */
  note?: string;
}
/**
 * The overwritten tensor.
 */
export interface TensorBox {
  id: number;
  title: string;
  note: string;
}
/**
 * A write that has no node of its own.
 */
export interface WriterBox {
  id?: number;
  title: string;
  note: string;
}
/**
 * An arrow between a marked node, the tensor's box or the writer's.
 */
export interface FaultArrow {
  kind: 'saves' | 'writes';
  start: number | 'writer';
  end: number | 'tensor';
  label: string;
}
/**
 * A notebook cell or a file.
 */
export interface Source {
  kind: 'cell' | 'file';
  /**
   * `In [3]`, or a short path.
   */
  label: string;
  /**
   * Files only: absolute.
   */
  path?: string;
  /**
   * Files only: the number of the last line that was not blank when it ran.
   */
  length?: number;
  cell_id?: string;
  /**
   * Cells only: the whole text as the editor showed it when it ran.
   */
  text?: string;
}
/**
 * A block of memory with every alias of it: one lane of the version history.
 */
export interface Tensor {
  /**
   * Plain text: `known`, `judge.2.weight`, `result of relu`.
   */
  name: string;
  /**
   * The module call that made it: `net.1`.
   */
  within?: string;
  shape: number[];
  dtype: string;
  device: string;
  /**
   * The last version seen.
   */
  version: number;
  aliases?: Alias[];
}
/**
 * Another name for some of a tensor's memory.
 */
export interface Alias {
  name: string;
  op: string;
  site?: number;
}
/**
 * What is told once the outcome is revealed.
 */
export interface Quiz {
  answer: 'fine' | 'error' | 'silent';
  feedback: Feedback;
  lines: QuizLine[];
  outputs: CellOutput[];
}
/**
 * For each prediction, why it is right or wrong.
 */
export interface Feedback {
  fine: Prose;
  error: Prose;
  silent: Prose;
}
/**
 * A line that a student can blame.
 */
export interface QuizLine {
  site: Site;
  guilty: boolean;
  why: Prose;
}
/**
 * Something that the cell printed, displayed or raised.
 */
export interface CellOutput {
  text: string;
  /**
   * Errors only.
   */
  traceback?: string;
  /**
   * A picture, in base 64.
   */
  png?: string;
}
