/** Gives each part of a scene its place. */
import type { Host } from '../host';
import { groupKey, type Arrow, type Scene } from '../model/scene';
import type { Group } from '../report';
import { clusterName, FRAME_MARGIN, pairOf, toDot } from './dot';
import { runGraphviz } from './engine';
import { around, centre, grow, right, union, type Point, type Rect } from './geometry';
import { boxSize, frameTitleSize, textWidth } from './measure';

export interface Route {
  arrow: Arrow;
  path: string;
  /** The arrowhead runs from `base` to `tip`. */
  base: Point;
  tip: Point;
  label?: Point;
}

export interface Layout {
  scene: Scene;
  /** Boxes and frames, by key. A group has the same key folded and unfolded. */
  rects: Map<string, Rect>;
  routes: Route[];
  bounds: Rect;
}

interface GraphvizJson {
  bb: string;
  objects?: { name: string; pos?: string; bb?: string }[];
  edges?: { id: string; pos?: string; lp?: string }[];
}

export async function layOut(
  scene: Scene,
  groups: Group[],
  host: Host,
  signal: AbortSignal,
): Promise<Layout> {
  const graph = JSON.parse(await runGraphviz(host, toDot(scene, groups), signal)) as GraphvizJson;
  const objects = new Map(graph.objects?.map(object => [object.name, object]));
  const rects = new Map<string, Rect>();
  for (const box of scene.boxes) {
    const position = objects.get(box.key)?.pos;
    if (position) rects.set(box.key, around(point(position), boxSize(box)));
  }
  for (const frame of scene.frames) {
    rects.set(groupKey(frame), rectangle(objects.get(clusterName(frame))?.bb ?? graph.bb));
  }
  const routes = (graph.edges ?? []).flatMap(({ id, pos, lp }) =>
    pos ? route(scene.arrows[Number(id)], pos, lp) : [],
  );
  const layout = { scene, rects, routes, bounds: grow(rectangle(graph.bb), 12) };
  splitPair(layout);
  trimFrames(layout, groups);
  return layout;
}

/** The room that the fault takes up, most important part first. */
export function faultRects({ scene, rects, routes }: Layout): Rect[] {
  const parts = [
    scene.boxes.find(box => box.role === 'saved'),
    scene.boxes.find(box => box.kind === 'tensor'),
    scene.boxes.find(box => box.role === 'write'),
  ];
  const captions = routes.flatMap(({ arrow, label }) =>
    label ? around(label, { width: textWidth(arrow.label ?? '', 'note'), height: 14 }) : [],
  );
  return [...parts.flatMap(box => (box && rects.get(box.key)) ?? []), ...captions];
}

/** Graphviz's y axis points up. */
function point(text: string): Point {
  const [x, y] = text.split(',').map(Number);
  return { x, y: -y };
}

function rectangle(text: string): Rect {
  const [left, low, far, high] = text.split(',').map(Number);
  return { x: left, y: -high, width: far - left, height: high - low };
}

/** Reads a spline such as `e,5,1 5,9 5,7 5,5 5,3`, where `e` or `s` marks the arrow's tip. */
function route(arrow: Arrow, spline: string, label: string | undefined): Route {
  const [tip, ...rest] = spline.split(' ');
  const points = rest.map(point);
  if (tip.startsWith('s')) points.reverse();
  const [start, ...curve] = points.map(({ x, y }) => `${x},${y}`);
  return {
    arrow,
    path: `M${start} C${curve.join(' ')}`,
    base: points[points.length - 1],
    tip: point(tip.slice(2)),
    label: label ? point(label) : undefined,
  };
}

function splitPair({ scene, rects, routes }: Layout): void {
  const pair = pairOf(scene);
  if (!pair) return;
  const [saver, tensor] = [boxSize(pair.saver), boxSize(pair.tensor)];
  const { x, y } = centre(rects.get(pair.saver.key)!);
  const start = x - (saver.width + pair.gap + tensor.width) / 2 + saver.width;
  const end = start + pair.gap;
  rects.set(pair.saver.key, around({ x: start - saver.width / 2, y }, saver));
  rects.set(pair.tensor.key, around({ x: end + tensor.width / 2, y }, tensor));
  routes.push({
    arrow: scene.arrows.find(arrow => arrow.kind === 'saves')!,
    path: `M${start},${y} H${end - 8}`,
    base: { x: end - 8, y },
    tip: { x: end, y },
    label: { x: (start + end) / 2 + 2, y: y - 11 },
  });
}

/** The tensor and an outside writer belong to no module, so frames draw back from them. */
function trimFrames({ scene, rects }: Layout, groups: Group[]): void {
  const guests = scene.boxes.filter(box => !box.nodes.length);
  if (!guests.length) return;
  const guestsStart = union(guests.map(box => rects.get(box.key)!)).x;
  for (let frame = guests[0].frame; frame !== undefined; frame = groups[frame].parent) {
    const members = [
      ...scene.boxes.filter(box => box.frame === frame && box.nodes.length).map(box => box.key),
      ...scene.frames.filter(inner => groups[inner].parent === frame).map(groupKey),
    ];
    const rect = rects.get(groupKey(frame))!;
    const end = Math.max(
      right(union(members.map(key => rects.get(key)!))) + FRAME_MARGIN,
      rect.x + frameTitleSize(groups[frame]).width + FRAME_MARGIN,
    );
    if (end > guestsStart - 4) return;
    rect.width = end - rect.x;
  }
}
