/** Folds the graph into the boxes, frames and arrows that get drawn. */
import { labels } from '../labels';
import type { Finding } from '../report';
import { groupTitle, insideGroup, nameEnd, nameList } from './names';
import { unique, type Tables } from './tables';

const LATER_WRITES_DRAWN = 3;
const TENSOR_NAME_LENGTH = 24;

export interface Box {
  key: string;
  /** `writer` is an in-place operation with no node of its own. */
  kind: 'node' | 'group' | 'writer' | 'tensor';
  /** Its index among the report's nodes, groups, operations or tensors; -1 if it has none. */
  id: number;
  title: string;
  forwardTitle?: string;
  subtitle: string;
  /** The unfolded group around it. */
  frame?: number;
  /** The nodes that it stands for: none for the tensor, or a writer outside the graph. */
  nodes: number[];
  role?: 'saved' | 'write' | 'later-write';
  /** How many of its nodes are stale, in any finding. */
  stale: number;
}

export interface Arrow {
  from: string;
  to: string;
  kind: 'data' | 'saves' | 'writes';
  label?: string;
}

export interface Scene {
  boxes: Box[];
  /** The unfolded groups, outermost first. */
  frames: number[];
  arrows: Arrow[];
  boxOfNode: Map<number, Box>;
}

export interface SceneOptions {
  backward: number | null;
  open: ReadonlySet<number>;
  finding: Finding | null;
  /** Leave out every hint at a finding. */
  concealed: boolean;
}

export const groupKey = (group: number) => `group-${group}`;

/** The nodes in a finding's picture: the stale one, then its writers. */
export function faultNodes(finding: Finding): number[] {
  const writes = finding.writes.slice(0, 1 + LATER_WRITES_DRAWN);
  return [finding.node.id, ...writes.map(write => write.node)].filter(id => id !== null);
}

export function buildScene(tables: Tables, options: SceneOptions): Scene {
  const { report } = tables;
  const fault = options.finding ? faultNodes(options.finding) : [];
  const ids = unique([...tables.graphOf(options.backward), ...fault]).sort((a, b) => a - b);
  const used = new Set(ids.flatMap(id => report.nodes[id].inputs ?? []));
  const stale = options.concealed ? new Set<number>() : staleNodes(report.findings);

  const boxes = new Map<string, Box>();
  const boxOfNode = new Map<number, Box>();
  for (const id of ids) {
    const node = report.nodes[id];
    if (node.leaf && used.has(id) && !fault.includes(id)) continue;
    const folded = tables.groupPath(node.group).find(group => !options.open.has(group));
    const box =
      folded === undefined
        ? nodeBox(tables, id)
        : (boxes.get(groupKey(folded)) ?? groupBox(tables, folded));
    box.nodes.push(id);
    if (stale.has(id)) box.stale += 1;
    boxes.set(box.key, box);
    boxOfNode.set(id, box);
  }

  const arrows = new Map<string, Arrow>();
  for (const [id, { key: to }] of boxOfNode) {
    for (const input of report.nodes[id].inputs ?? []) {
      const from = boxOfNode.get(input)?.key;
      if (from !== undefined && from !== to)
        arrows.set(`${from} ${to}`, { from, to, kind: 'data' });
    }
  }

  const scene = {
    boxes: [...boxes.values()],
    frames: unique([...boxes.values()].flatMap(box => tables.groupPath(box.frame))),
    arrows: [...arrows.values()],
    boxOfNode,
  };
  if (options.finding && !options.concealed) addFault(scene, tables, options.finding);
  return scene;
}

function staleNodes(findings: Finding[]): Set<number> {
  const shown = findings.filter(finding => !finding.quiet);
  return new Set(
    shown.flatMap(({ node, also }) => [node.id ?? [], also.map(other => other.node)].flat()),
  );
}

function nodeBox(tables: Tables, id: number): Box {
  const node = tables.report.nodes[id];
  const notes = [
    insideGroup(nameList(tables.leavesOf(id)), tables.report.groups, node.group),
    node.label ? `→ ${node.label}` : '',
    node.cut_inputs ? `(${labels.cutInputs(node.cut_inputs)})` : '',
  ];
  return {
    key: String(id),
    kind: 'node',
    id,
    title: node.name,
    forwardTitle: node.op,
    subtitle: notes.filter(Boolean).join(' '),
    frame: node.group,
    nodes: [],
    stale: 0,
  };
}

function groupBox(tables: Tables, id: number): Box {
  const { detail, parent } = tables.report.groups[id];
  return {
    key: groupKey(id),
    kind: 'group',
    id,
    title: groupTitle(tables.report.groups, id),
    subtitle: detail,
    frame: parent,
    nodes: [],
    stale: 0,
  };
}

/** Adds the overwritten tensor and its writers, unless the user has folded the stale node away. */
function addFault(scene: Scene, tables: Tables, finding: Finding): void {
  const { captions } = finding;
  const boxOf = (node: number | null) => (node === null ? undefined : scene.boxOfNode.get(node));
  const saver = boxOf(finding.node.id);
  if (saver?.kind === 'group') return;
  if (saver) Object.assign(saver, { role: 'saved', subtitle: captions.node || saver.subtitle });

  const add = (box: Pick<Box, 'kind' | 'id' | 'title' | 'subtitle' | 'role'>): Box => {
    const added = { ...box, key: box.kind, nodes: [], stale: 0 };
    scene.boxes.push(added);
    return added;
  };
  let target = saver;
  if (finding.tensor !== null) {
    const title = nameEnd(tables.report.tensors[finding.tensor].name, TENSOR_NAME_LENGTH);
    target = add({ kind: 'tensor', id: finding.tensor, title, subtitle: captions.tensor });
    if (saver) {
      scene.arrows.push({ from: saver.key, to: target.key, kind: 'saves', label: captions.saves });
    }
  }
  const addArrow = (writer: Box, label: string | undefined) => {
    if (target) scene.arrows.push({ from: writer.key, to: target.key, kind: 'writes', label });
  };

  const [first, ...later] = finding.writes;
  if (!first) return;
  let writer = boxOf(first.node);
  // A node that overwrites what it saved plays two parts, and gets a box for each.
  if (!writer || writer === saver) {
    const id = writerOperation(tables, finding);
    const subtitle = captions.writer_detail;
    writer = add({ kind: 'writer', id, title: captions.writer, subtitle, role: 'write' });
  } else if (writer.kind === 'node') {
    Object.assign(writer, { role: 'write', subtitle: captions.writer_detail });
  }
  addArrow(writer, captions.writes);

  for (const { node, before, after } of later.slice(0, LATER_WRITES_DRAWN)) {
    const box = boxOf(node);
    if (box?.kind !== 'node' || box.role) continue;
    box.role = 'later-write';
    addArrow(box, before === null || after === null ? '' : labels.versionChange(before, after));
  }
}

function writerOperation(tables: Tables, finding: Finding): number {
  const step = finding.places.find(place => place.role === 'write')?.step;
  const writes = finding.tensor === null ? [] : tables.writesTo[finding.tensor];
  return writes.find(write => write.step === step)?.operation ?? -1;
}
