/** Gives each part of a scene its place. */
import type { Host } from '../host';
import { groupKey, type Arrow, type Scene } from '../model/scene';
import type { Group } from '../report';
import { clusterName, toDot } from './dot';
import { runGraphviz } from './engine';
import { placeFault } from './fault';
import { around, grow, union, type Point, type Rect } from './geometry';
import { boxSize } from './measure';

export interface Route {
  arrow: Arrow;
  path: string;
  /** The arrowhead runs from `base` to `tip`. */
  base: Point;
  tip: Point;
  label?: Rect;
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
  edges?: { id?: string; pos?: string }[];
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
    if (position) rects.set(box.key, around(point(position), boxSize(box, scene.labels)));
  }
  for (const frame of scene.frames) {
    rects.set(groupKey(frame), rectangle(objects.get(clusterName(frame))?.bb ?? graph.bb));
  }
  const routes = (graph.edges ?? []).flatMap(({ id, pos }) =>
    id && pos ? route(scene.arrows[Number(id)], pos) : [],
  );

  const fault = placeFault(scene, rects);
  const labels = fault.routes.flatMap(route => route.label ?? []);
  return {
    scene,
    rects: new Map([...rects, ...fault.rects]),
    routes: [...routes, ...fault.routes],
    bounds: grow(union([rectangle(graph.bb), ...fault.rects.values(), ...labels]), 12),
  };
}

/** The room that the fault takes up, most important part first. */
export function faultRects({ scene, rects, routes }: Layout): Rect[] {
  const parts = [
    scene.boxes.find(box => box.role === 'saved'),
    scene.boxes.find(box => box.kind === 'tensor'),
    scene.boxes.find(box => box.role === 'write'),
  ];
  return [
    ...parts.flatMap(box => (box && rects.get(box.key)) ?? []),
    ...routes.flatMap(route => route.label ?? []),
  ];
}

/** Graphviz's y axis points up. Mirroring x sends its skip edges left, away from the fault. */
function point(text: string): Point {
  const [x, y] = text.split(',').map(Number);
  return { x: -x, y: -y };
}

function rectangle(text: string): Rect {
  const [x0, y0, x1, y1] = text.split(',').map(Number);
  return { x: -x1, y: -y1, width: x1 - x0, height: y1 - y0 };
}

/** Reads a spline such as `e,5,1 5,9 5,7 5,5 5,3`, where `e` marks the arrow's tip. */
function route(arrow: Arrow, spline: string): Route {
  const [tip, ...rest] = spline.split(' ');
  const points = rest.map(point);
  const [start, ...curve] = points.map(({ x, y }) => `${x},${y}`);
  return {
    arrow,
    path: `M${start} C${curve.join(' ')}`,
    base: points[points.length - 1],
    tip: point(tip.slice(2)),
  };
}
