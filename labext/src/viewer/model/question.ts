/**
 * A report with its outcome taken out. The views draw this in place of the real one until the
 * reveal, so none of them can give the answer away. Fields are copied by name: a new one stays out.
 */
import type { GraphNode, Report, Step, Write } from '../report';
import { unique, type Tables } from './tables';

/** Modules are unfolded in a graph of up to this many nodes. */
const FEW_NODES = 40;

export function withoutOutcome(tables: Tables): Report {
  const { report } = tables;
  const cut = startOfLastPass(report.steps);
  // A write that went past both PyTorch and the counter is only ever noticed if it did harm.
  const isTelling = (write: Write) =>
    report.operations[write.operation].unseen && write.before === write.after;
  const writes = report.writes.filter(write => write.step < cut && !isTelling(write));
  const nodes = report.nodes.slice(0, report.nodes.findLastIndex(node => node.step < cut) + 1);
  const { steps, stepOf } = neutralSteps(tables, cut, new Set(writes.map(write => write.step)));

  // The report lists the stale tensors first.
  const saves = nodes.flatMap(node => node.saved ?? []);
  const tensors = positions([...saves, ...writes].map(one => one.tensor));
  const versions = new Map([
    ...saves.map(({ tensor, version }) => [tensor, version] as const),
    ...writes.map(({ tensor, after }) => [tensor, after] as const),
  ]);
  const operations = positions(writes.map(write => write.operation));
  // Repeated blocks are folded around the faulty one, so only modules are kept.
  const moduleAt = (group: number | undefined) =>
    tables.groupPath(group).findLast(id => report.groups[id].kind === 'module');

  const neutralNode = (node: GraphNode): GraphNode => ({
    ...pick(node, 'name', 'op', 'inputs', 'label', 'leaf', 'site', 'stack', 'module'),
    ...pick(node, 'shape', 'dtype', 'note'),
    step: stepOf[Math.min(node.step, cut - 1)],
    group: moduleAt(node.group),
    folded: node.leaf,
    saved: node.saved?.map(saved => ({
      ...pick(saved, 'slot', 'version', 'shape', 'values'),
      tensor: tensors.get(saved.tensor)!,
    })),
  });
  return {
    ...pick(report, 'schema', 'versions', 'language', 'sources', 'sites', 'stacks', 'annotated'),
    status: 'incomplete',
    headline: tables.labels.concealedHeadline,
    summary: tables.labels.concealedSummary,
    notices: [],
    findings: [],
    backwards: [],
    steps,
    nodes: nodes.map(neutralNode),
    groups: report.groups.map(group => ({
      ...pick(group, 'kind', 'label', 'title', 'detail'),
      parent: moduleAt(group.parent),
      open: nodes.length <= FEW_NODES,
    })),
    tensors: [...tensors.keys()].map(id => ({
      ...pick(report.tensors[id], 'name', 'within', 'shape', 'dtype', 'device'),
      version: versions.get(id)!,
    })),
    operations: [...operations.keys()].map(id => ({
      ...pick(report.operations[id], 'label', 'op', 'site', 'stack'),
      count: 1,
      harmless: true,
      verdict: '',
    })),
    writes: writes.map(write => ({
      ...pick(write, 'before', 'after', 'node'),
      step: stepOf[write.step],
      tensor: tensors.get(write.tensor)!,
      operation: operations.get(write.operation)!,
    })),
  };
}

/** How far that pass gets, and whether anything comes after it, is the answer. */
function startOfLastPass(steps: Step[]): number {
  const last = steps.findLast(step => step.backward !== undefined);
  return last ? steps.findIndex(step => step.backward === last.backward) : steps.length;
}

/** The steps before `cut`, with one for each earlier pass, then the question; and their numbers. */
function neutralSteps({ report, labels }: Tables, cut: number, writing: Set<number>) {
  const nameOf = (backward: number) => `\`\` ${report.backwards[backward].label} \`\``;
  const steps: Step[] = [];
  const stepOf = report.steps.slice(0, cut).map((step, index) => {
    const { phase, site, backward } = step;
    if (backward === undefined) {
      const text = step.neutral_text ?? step.text;
      if (phase !== 'write' || writing.has(index)) steps.push({ phase, site, text });
    } else if (backward !== report.steps[index - 1]?.backward) {
      steps.push({ phase, site, text: labels.quiz.earlierBackward(nameOf(backward)) });
    }
    return Math.max(0, steps.length - 1);
  });
  const { site, backward } = report.steps.at(cut) ?? {};
  const text =
    backward === undefined ? labels.quiz.next : labels.quiz.nextBackward(nameOf(backward));
  return { steps: [...steps, { phase: 'backward' as const, site, text }], stepOf };
}

const positions = (ids: number[]) => new Map(unique(ids).map((id, position) => [id, position]));

function pick<Whole, Key extends keyof Whole>(whole: Whole, ...keys: Key[]): Pick<Whole, Key> {
  return Object.fromEntries(keys.map(key => [key, whole[key]])) as Pick<Whole, Key>;
}
