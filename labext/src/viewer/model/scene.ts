/** Folds the graph into the boxes, frames and arrows that get drawn. */
import type { Labels } from '../labels';
import type { Drawing, FaultArrow, WriterBox } from '../report';
import { groupTitle } from './names';
import { unique, type Tables } from './tables';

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
  labels: Labels;
}

export interface SceneOptions {
  backward: number | null;
  open: ReadonlySet<number>;
  fault: Drawing | undefined;
}

export const groupKey = (group: number) => `group-${group}`;

export function buildScene(tables: Tables, options: SceneOptions): Scene {
  const { report } = tables;
  const marked = options.fault?.nodes.map(({ node }) => node) ?? [];
  const graph = tables.graphOf(options.backward);
  const ids = new Uint32Array([...graph, ...marked.filter(id => !graph.has(id))]).sort();
  // For each group, the outermost folded one around it, itself included. Parents come first.
  const foldedInto: (number | undefined)[] = [];
  report.groups.forEach(({ parent }, id) => {
    const outer = parent === undefined ? undefined : foldedInto[parent];
    foldedInto.push(outer ?? (options.open.has(id) ? undefined : id));
  });

  const boxes: Box[] = [];
  const boxOfGroup = new Map<number, Box>();
  const boxOfNode = new Map<number, Box>();
  for (const id of ids) {
    const node = report.nodes[id];
    if (node.folded) continue;
    const folded = node.group === undefined ? undefined : foldedInto[node.group];
    let box = folded === undefined ? undefined : boxOfGroup.get(folded);
    if (!box) {
      box = folded === undefined ? nodeBox(tables, id) : groupBox(tables, folded);
      if (folded !== undefined) boxOfGroup.set(folded, box);
      boxes.push(box);
    }
    box.nodes.push(id);
    if (node.stale) box.stale += 1;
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
    boxes,
    frames: unique(boxes.flatMap(box => tables.groupPath(box.frame))),
    arrows: [...arrows.values()],
    boxOfNode,
    labels: tables.labels,
  };
  if (options.fault) addFault(scene, options.fault);
  return scene;
}

function nodeBox(tables: Tables, id: number): Box {
  const node = tables.report.nodes[id];
  return {
    key: String(id),
    kind: 'node',
    id,
    title: node.name,
    forwardTitle: node.op,
    subtitle: node.note ?? '',
    frame: node.group,
    nodes: [],
    stale: 0,
  };
}

function groupBox(tables: Tables, id: number): Box {
  const group = tables.report.groups[id];
  return {
    key: groupKey(id),
    kind: 'group',
    id,
    title: groupTitle(group),
    subtitle: group.detail,
    frame: group.parent,
    nodes: [],
    stale: 0,
  };
}

/** Adds the overwritten tensor and its writers, unless the user has folded the stale node away. */
function addFault(scene: Scene, { nodes, tensor, writer, arrows }: Drawing): void {
  const isFolded = (node: number) => scene.boxOfNode.get(node)?.kind !== 'node';
  if (nodes.some(({ node, role }) => role === 'saved' && isFolded(node))) return;
  for (const { node, role, note } of nodes) {
    const box = scene.boxOfNode.get(node);
    if (box?.kind === 'node') Object.assign(box, { role, subtitle: note || box.subtitle });
  }
  const add = (kind: 'tensor' | 'writer', { id = -1, title, note }: WriterBox, role?: 'write') =>
    scene.boxes.push({ key: kind, kind, id, title, subtitle: note, role, nodes: [], stale: 0 });
  if (tensor) add('tensor', tensor);
  if (writer) add('writer', writer, 'write');

  const keyOf = (end: FaultArrow['start' | 'end']) =>
    typeof end === 'string' ? end : scene.boxOfNode.get(end)?.key;
  for (const { kind, start, end, label } of arrows) {
    const [from, to] = [keyOf(start), keyOf(end)];
    // Of the writers that are folded into one box, only the first gets an arrow.
    const isDrawn = scene.arrows.some(arrow => arrow.kind === kind && arrow.from === from);
    if (from && to && !isDrawn) scene.arrows.push({ from, to, kind, label });
  }
}
