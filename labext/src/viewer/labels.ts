/** The viewer's own words. Everything about a particular program is worded by Python. */

const count = (n: number, noun: string) => `${n.toLocaleString('en')} ${noun}${n === 1 ? '' : 's'}`;

export const labels = {
  viewer: 'gradwatch report',

  // Header
  previousFinding: 'Previous finding',
  nextFinding: 'Next finding',
  findingPosition: (n: number, total: number) => `${n} of ${total}`,
  notes: (n: number) => count(n, 'note'),
  present: 'Present',
  leavePresent: 'Exit',
  conceal: 'Hide diagnosis',
  reveal: 'Reveal diagnosis',
  concealedHeadline: 'What will backward do?',
  concealedSummary: 'Step with ← and →. Press R to reveal the diagnosis.',

  // Diagnosis
  storyTabs: 'Diagnosis and source',
  diagnosis: 'Diagnosis',
  source: 'Source',
  location: (source: string, line: number) => `${source}, line ${line}`,
  line: (line: number) => `Line ${line}`,
  jumpTo: (location: string) => `Go to ${location}`,
  window: 'somewhere between',
  windowEnd: 'and',
  again: 'and again',
  laterWrites: (n: number) => `and ${count(n, 'more line')}`,
  aliasChain: 'One memory, several names',
  warnings: 'Tempting, but wrong',
  torchMessage: 'PyTorch’s message',
  savedValues: 'Saved',
  changedValues: 'Changed to',
  foundValues: 'Backward found',

  // Fixes
  fix: 'Fix',
  otherFix: 'Or',
  apply: 'Apply to cell',
  applyOutcome: {
    applied: 'Applied. Run the cell again to check it, or undo in the cell.',
    changed: 'Not applied: the cell has changed since it ran. Run it again for a fresh report.',
    missing: 'Not applied: no open cell reads as that one did when it ran.',
    'read-only': 'Not applied: the cell is read-only.',
  },
  unreachable: (location: string) => `Can’t open ${location} from here.`,

  // Graph
  graph: 'Autograd graph',
  graphHint: 'Drag to pan · Ctrl + scroll to zoom',
  search: 'Search nodes, tensors, modules, code',
  searchResults: 'Search results',
  noMatches: 'No matches',
  notSearched: (n: number) => `Not searched: ${count(n, 'node')} left out of this large report`,
  moreMatches: (n: number) => `${n.toLocaleString('en')} more: keep typing`,
  kinds: { node: 'node', tensor: 'tensor', group: 'module', operation: 'write', site: 'line' },
  backwardChoice: 'Backward pass',
  allNodes: 'Everything recorded',
  failedPass: 'failed',
  times: (n: number) => `× ${n.toLocaleString('en')}`,
  forwardNames: 'Forward names',
  focus: 'Focus',
  focusHint: 'Go back to the fault (0)',
  fit: 'Fit',
  fitHint: 'Show the whole graph (F)',
  zoomIn: 'Zoom in',
  zoomOut: 'Zoom out',
  exportAs: (format: string) => `Export ${format}`,
  exportFailed: (reason: string) => `The picture was not exported: ${reason}`,
  layingOut: 'Laying out the graph…',
  layoutFailed: (reason: string) => `The graph could not be laid out: ${reason}`,
  emptyGraph: 'No autograd nodes were recorded.',
  cutInputs: (n: number) => `${count(n, 'input')} left out`,
  leftOut: (n: number) => `${n.toLocaleString('en')} left out`,
  staleInside: (n: number) => count(n, 'stale node'),
  roles: { saved: 'saved the tensor', write: 'overwrote the tensor' },
  progress: { visited: 'backward has run it', failed: 'backward stops here' },
  runs: ({ count, inner }: { count: number; inner?: boolean }) =>
    count < 2
      ? ''
      : inner
        ? `${count.toLocaleString('en')} writes inside`
        : `× ${count.toLocaleString('en')}`,
  version: (v: number) => `v${v}`,
  versionChange: (before: number, after: number) =>
    before === after ? `stays v${before}` : `v${before} → v${after}`,
  savedAndNow: (saved: number, now: number) => `saved v${saved} · now v${now}`,

  // Details
  details: 'Details',
  close: 'Close details',
  result: 'Result',
  type: 'Type',
  module: 'Module',
  leaves: 'Leaves',
  saves: 'Saves',
  savedBy: 'Saved by',
  savedAt: (slot: string, version: number) => `as ${slot}, at v${version}`,
  stale: 'stale',
  writes: 'Writes',
  viewOf: (name: string, shape: string) => `, a view of ${name} ${shape}`,
  versions: 'Versions',
  neverWritten: (version: number) => `v${version}, with no write recorded`,
  aliases: 'Aliases',
  nodes: 'Nodes',
  stack: 'Stack',
  more: (n: number) => `and ${n.toLocaleString('en')} more`,
  showMore: (n: number) => `Show more (${n.toLocaleString('en')})`,

  // Replay and history
  replay: 'Replay',
  stepSlider: 'Step',
  previousStep: 'Previous step',
  nextStep: 'Next step',
  play: 'Play',
  pause: 'Pause',
  leaveReplay: 'Show all',
  stepPosition: (n: number, total: number) => `Step ${n} of ${total}`,
  replayHint: (total: number) => `Replay the run in ${count(total, 'step')}`,
  historyTabs: 'History and operations',
  history: 'Version history',
  phases: { forward: 'forward', write: 'update', backward: 'backward' },
  events: { save: 'saved', write: 'written', read: 'read by backward' },
  event: (tensor: string, what: string, by: string, version: string, step: number) =>
    `${tensor} ${what}: ${by}, ${version}, step ${step}`,
  within: (module: string) => `in ${module}`,
  alsoKnownAs: (names: string) => `also ${names}`,
  moreTensors: (n: number) => `Show more tensors (${n.toLocaleString('en')})`,
  fewerTensors: 'Show fewer',
  noTensors: 'No tensor was saved or written.',
  operations: (n: number) => `In-place operations (${n})`,
  filterOperations: 'Filter operations',
  verdicts: { all: 'All', harmful: 'Harmful', harmless: 'Harmless' },
  columns: { operation: 'Operation', where: 'Where', tensors: 'Tensors', verdict: 'Verdict' },
  noOperations: 'No in-place operations.',

  // Bad input
  unreadable: 'gradwatch can’t show this report.',
  emptyFile: 'It is empty.',
  truncated: 'It is cut short: the JSON ends before it is complete.',
  notJson: (reason: string) => `It is not JSON: ${reason}`,
  notReport: 'It is not a gradwatch report: it has no schema number.',
  newerSchema: (schema: number, newest: number) =>
    `It has format ${schema}, from a newer gradwatch, and this viewer reads up to format ${newest}. ` +
    'Upgrade gradwatch where this page is served.',
  badPacking: 'It is damaged: its packed tables cannot be unpacked.',
  missingField: (path: string) => `It is damaged: ${path} is missing or has the wrong type.`,
  danglingIndex: (path: string) => `It is damaged: ${path} refers to an entry that is not there.`,
  drawingFailed: (reason: string) => `Drawing it failed: ${reason}`,

  // JupyterLab
  fileType: 'gradwatch report',
  toggleCell: 'Toggle gradwatch on This Cell',
  toggleCellHint: 'Watch this cell with gradwatch',
  kernelLoadFailed: (reason: string) => `gradwatch could not be loaded in the kernel: ${reason}`,
};
