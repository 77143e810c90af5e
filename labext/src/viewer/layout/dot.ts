/** Describes a scene to Graphviz. */
import { groupKey, type Box, type Scene } from '../model/scene';
import { append } from '../model/tables';
import type { Group } from '../report';
import type { Size } from './geometry';
import { boxSize, frameTitleSize, textWidth } from './measure';

export const FRAME_MARGIN = 10;
/** Above this many boxes, a quicker and rougher layout is worth it. */
const LARGE = 300;

/**
 * The stale node and its tensor, side by side. Graphviz gets them as one node with a port each,
 * because its edges within a rank are unreliable inside clusters.
 */
export interface Pair {
  saver: Box;
  tensor: Box;
  gap: number;
}

export function pairOf(scene: Scene): Pair | undefined {
  const saves = scene.arrows.find(arrow => arrow.kind === 'saves');
  const saver = scene.boxes.find(box => box.key === saves?.from);
  const tensor = scene.boxes.find(box => box.key === saves?.to);
  const gap = Math.max(64, textWidth(saves?.label ?? '', 'note') + 36);
  return saver && tensor && { saver, tensor, gap };
}

export const clusterName = (group: number) => `cluster_${groupKey(group)}`;

export function toDot(scene: Scene, groups: Group[]): string {
  const pair = pairOf(scene);
  const contents = new Map<number | undefined, string[]>();
  for (const box of scene.boxes) {
    if (box !== pair?.tensor) append(contents, box.frame, nodeStatement(box, pair));
  }
  for (const frame of scene.frames.toReversed()) {
    const body = contents.get(frame)?.join('\n') ?? '';
    const label = spacer(frameTitleSize(groups[frame]));
    append(
      contents,
      groups[frame].parent,
      `subgraph "${clusterName(frame)}" { label=${label} labeljust=l margin=${FRAME_MARGIN}\n${body} }`,
    );
  }

  const end = (key: string, side: 'n' | 's') => {
    if (key === pair?.saver.key) return `"${key}":saver:${side}`;
    return key === pair?.tensor.key ? `"${pair.saver.key}":tensor:${side}` : `"${key}"`;
  };
  const edges = scene.arrows.map(({ kind, from, to, label }, id) => {
    if (kind === 'saves') return '';
    if (kind === 'data') {
      // Heavy edges stay straight, so the stale node keeps its place in the flow.
      const weight = from === pair?.saver.key || to === pair?.saver.key ? 12 : 3;
      return `${end(from, 's')} -> ${end(to, 'n')} [id=${id} weight=${weight}]`;
    }
    // Declared backwards, so that the writer is ranked below the node that saved first.
    const room = label
      ? `label=${spacer({ width: textWidth(label, 'note') + 12, height: 14 })}`
      : '';
    return `${end(to, 's')} -> ${end(from, 'n')} [id=${id} dir=back ${room}]`;
  });

  const effort = scene.boxes.length > LARGE ? 'nslimit=2 nslimit1=2 mclimit=0.3' : '';
  return `digraph { graph [ranksep=0.3 nodesep=0.28 newrank=true ${effort}]
    node [shape=box label="" fixedsize=true] edge [arrowsize=0.7]
    ${contents.get(undefined)?.join('\n') ?? ''}\n${edges.join('\n')} }`;
}

function nodeStatement(box: Box, pair: Pair | undefined): string {
  const size = boxSize(box);
  if (box !== pair?.saver)
    return `"${box.key}" [width=${size.width / 72} height=${size.height / 72}]`;
  const tensor = boxSize(pair.tensor);
  const height = Math.max(size.height, tensor.height);
  const cells = [
    cell({ width: size.width, height }, 'port="saver"'),
    cell({ width: pair.gap, height }),
    cell({ width: tensor.width, height }, 'port="tensor"'),
  ];
  return `"${box.key}" [shape=plain fixedsize=false label=${table(cells)}]`;
}

const cell = ({ width, height }: Size, port = '') =>
  `<td ${port} fixedsize="true" width="${width}" height="${height}"></td>`;
const table = (cells: string[]) =>
  `<<table border="0" cellspacing="0" cellpadding="0"><tr>${cells.join('')}</tr></table>>`;
const spacer = (size: Size) => table([cell(size)]);
