/** Describes the graph's part of a scene to Graphviz. */
import { frameTitle } from '../model/names';
import { groupKey, type Scene } from '../model/scene';
import { append } from '../model/tables';
import type { Group } from '../report';
import type { Size } from './geometry';
import { boxSize, frameTitleSize } from './measure';

/** Above this many boxes, a quicker and rougher layout is worth it. */
const LARGE = 300;

export const clusterName = (group: number) => `cluster_${groupKey(group)}`;

export function toDot(scene: Scene, groups: Group[]): string {
  const contents = new Map<number | undefined, string[]>();
  for (const box of scene.boxes.filter(box => box.nodes.length)) {
    const { width, height } = boxSize(box, scene.labels);
    append(contents, box.frame, `"${box.key}" [width=${width / 72} height=${height / 72}]`);
  }
  for (const frame of scene.frames.toReversed()) {
    const body = contents.get(frame)?.join('\n') ?? '';
    const label = spacer(frameTitleSize(frameTitle(groups[frame], scene.labels)));
    const cluster = `subgraph "${clusterName(frame)}" { label=${label} margin=10\n${body} }`;
    append(contents, groups[frame].parent, cluster);
  }

  const [saver, writer] = ['saved', 'write'].map(
    role => scene.boxes.find(box => box.role === role && box.nodes.length)?.key,
  );
  const edges = scene.arrows.flatMap(({ kind, from, to }, id) => {
    // Heavy edges stay straight, so the stale node keeps its place in the flow.
    const weight = from === saver || to === saver ? 4 : 1;
    return kind === 'data' ? `"${from}" -> "${to}" [id=${id} weight=${weight}]` : [];
  });
  // The write came later, so it belongs lower down even if no data flows that way.
  if (saver && writer) edges.push(`"${saver}" -> "${writer}" [style=invis]`);

  const effort = scene.boxes.length > LARGE ? 'nslimit=2 nslimit1=2 mclimit=0.3' : '';
  return `digraph {
    graph [ranksep=0.33 nodesep=0.25 newrank=true ${effort}]
    node [shape=box label="" fixedsize=true]
    edge [arrowsize=0.7]
    ${contents.get(undefined)?.join('\n') ?? ''}
    ${edges.join('\n')}
  }`;
}

/** A label that only takes up room. */
function spacer({ width, height }: Size): string {
  const cell = `<td fixedsize="true" width="${width}" height="${height}"></td>`;
  return `<<table border="0" cellspacing="0" cellpadding="0"><tr>${cell}</tr></table>>`;
}
