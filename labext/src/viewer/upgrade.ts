/**
 * Gives a report of the first release the fields that say how to show it. Python decides them for
 * all later reports, but an old notebook must open with no kernel. So these are the plainest
 * values that lose nothing, and they need not follow Python's rules.
 */
import { labelsOf, type Labels } from './labels';
import type { Diff, Drawing, Edit, Finding, Place, Quote, Report } from './report';

export function upgrade(saved: Report): Report {
  if (saved.annotated) return saved;
  // The host's copy belongs to the notebook, and may be saved again.
  const report = JSON.parse(JSON.stringify(saved)) as Report;
  const { nodes, groups } = report;
  const labels = labelsOf(report);
  for (const node of nodes) {
    const leaves = (node.inputs ?? []).map(id => nodes[id]).filter(input => input.leaf);
    for (const leaf of leaves) leaf.folded = true;
    node.note = [
      leaves.flatMap(leaf => leaf.label ?? []).join(', '),
      node.label && `→ ${node.label}`,
      node.cut_inputs && `(${labels.cutInputs(node.cut_inputs)})`,
    ]
      .filter(Boolean)
      .join(' ');
    const around = groupsAround(report, node.group).map(id => groups[id]);
    node.module = around.find(group => group.kind === 'module')?.label;
  }
  for (const finding of report.findings) {
    finding.drawing = drawingOf(report, finding, labels);
    for (const place of finding.places) place.quotes = quotesOf(finding, place, labels);
    for (const fix of finding.fixes) fix.diff = fix.edits.map(diffOf);
    for (const id of [finding.node.id ?? [], finding.also.map(other => other.node)].flat()) {
      nodes[id].folded = false;
      nodes[id].stale ||= !finding.quiet;
    }
  }
  return report;
}

function groupsAround(report: Report, group: number | undefined): number[] {
  return group === undefined ? [] : [group, ...groupsAround(report, report.groups[group].parent)];
}

function drawingOf(report: Report, finding: Finding, labels: Labels): Drawing {
  const { captions, tensor, node, backward } = finding;
  const drawing: Drawing = { backward: backward.id, open: [], nodes: [], arrows: [] };
  if (node.id !== null) drawing.nodes.push({ node: node.id, role: 'saved', note: captions.node });
  if (tensor !== null) {
    drawing.tensor = { id: tensor, title: report.tensors[tensor].name, note: captions.tensor };
    if (node.id !== null) {
      drawing.arrows.push({ kind: 'saves', start: node.id, end: 'tensor', label: captions.saves });
    }
  }
  const end = tensor === null ? node.id : 'tensor';
  finding.writes.slice(0, 4).forEach(({ node: writer, before, after }, later) => {
    const isOwnBox = writer !== null && drawing.nodes.every(marked => marked.node !== writer);
    const note = later ? undefined : captions.writer_detail;
    if (isOwnBox) drawing.nodes.push({ node: writer, role: later ? 'later-write' : 'write', note });
    else if (later) return;
    else {
      const step = finding.places.find(place => place.role === 'write')?.step;
      const write = report.writes.find(one => one.tensor === tensor && one.step === step);
      drawing.writer = { id: write?.operation, title: captions.writer, note: note ?? '' };
    }
    const start = isOwnBox ? writer : 'writer';
    const label = later ? labels.versionChange(before ?? 0, after ?? 0) : captions.writes;
    if (end !== null) drawing.arrows.push({ kind: 'writes', start, end, label });
  });
  drawing.open = drawing.nodes.flatMap(one => groupsAround(report, report.nodes[one.node].group));
  return drawing;
}

function quotesOf({ writes }: Finding, { site, between, role }: Place, labels: Labels): Quote[] {
  const quotes: Quote[] = site ? [{ role: 'site', site }] : [];
  between?.forEach((site, end) =>
    quotes.push({ role: 'window', site, remark: end ? labels.windowEnd : labels.window }),
  );
  for (const { site } of role === 'write' ? writes.slice(1) : []) {
    if (site && !quotes.some(one => one.site.source === site.source && one.site.line === site.line))
      quotes.push({ role: 'again', site, remark: labels.again });
  }
  return quotes;
}

function diffOf(edit: Edit): Diff {
  const lines = (change: 'removed' | 'added', code: string) =>
    (code ? code.split('\n') : []).map((text, index) => ({
      change,
      text,
      line: change === 'removed' ? edit.line + index : undefined,
    }));
  return {
    source: edit.source,
    lines: [...lines('removed', edit.old), ...lines('added', edit.new)],
  };
}
