/**
 * Puts the overwritten tensor beside the finished graph, with an outside writer below it.
 * Given to Graphviz, they would widen the modules around them and bend the flow of data.
 */
import type { Arrow, Box, Scene } from '../model/scene';
import { around, bottom, centre, encloses, right, type Point, type Rect } from './geometry';
import type { Route } from './layout';
import { boxSize, textWidth } from './measure';

/** Right or left of the graph. */
type Side = 1 | -1;

const ARROWHEAD = 8;
const CLEARANCE = 16;
const SHORTEST_ARROW = 60;
const CAPTION_ROOM = 32;
const DROP_TO_WRITER = 44;
const BEND = 14;
const DETOUR = 50;
/** The arrow from a writer this near gets a clear path; a longer one may cross boxes. */
const NEAR = 320;

export function placeFault(
  scene: Scene,
  graph: ReadonlyMap<string, Rect>,
): { rects: Map<string, Rect>; routes: Route[] } {
  const extras = scene.boxes.filter(box => !box.nodes.length);
  if (!extras.length) return { rects: new Map(), routes: [] };
  const rectOf = (role: Box['role']) =>
    graph.get(scene.boxes.find(box => box.role === role)?.key ?? '');
  const boxes = scene.boxes.flatMap(box => graph.get(box.key) ?? []);
  const writer = rectOf('write');
  const origin = { x: 0, y: 0, width: 0, height: 0 };
  // Spoiled leaves have that role too, and no arrow.
  const ends = scene.arrows.flatMap(({ kind, from, to }) => (kind === 'data' ? [] : [from, to]));
  const joined = scene.boxes.find(box => box.role === 'saved' && ends.includes(box.key));
  const anchor =
    graph.get(joined?.key ?? '') ?? rectOf('saved') ?? writer ?? boxes.at(-1) ?? origin;

  const side: Side = isBlocked(anchor, 1, boxes) && !isBlocked(anchor, -1, boxes) ? -1 : 1;
  const sizes = extras.map(box => boxSize(box, scene.labels));
  const width = Math.max(...sizes.map(size => size.width));
  // With no stale node, the tensor sits a little above its writer, for the arrow to bend up to.
  const top = centre(anchor).y - (anchor === writer ? 60 : 0);
  const middles = sizes.map((_, index) => top + index * (sizes[0].height + DROP_TO_WRITER));
  const end = middles[middles.length - 1] + sizes[0].height / 2;
  const reach = writer && writer.y - anchor.y < NEAR ? Math.max(end, bottom(writer)) : end;
  const beside = [...graph.values()].filter(
    rect => bottom(rect) > top - sizes[0].height / 2 && rect.y < reach,
  );
  const firstCaption = scene.arrows.find(arrow => arrow.kind !== 'data')?.label ?? '';
  const nearest =
    side * edge(anchor, side) +
    Math.max(SHORTEST_ARROW, textWidth(firstCaption, 'note') + CAPTION_ROOM);
  const past = (rect: Rect) => side * edge(rect, side) + CLEARANCE;
  // Staying close to the stale node matters more than leaving a wide frame around it.
  const inTheWay = beside.filter(rect => !encloses(rect, anchor) || past(rect) < nearest + DETOUR);
  const clear = Math.max(nearest, ...inTheWay.map(past));
  const x = side * (clear + width / 2);
  const rects = new Map(extras.map((box, i) => [box.key, around({ x, y: middles[i] }, sizes[i])]));

  const all = new Map([...graph, ...rects]);
  const routes = scene.arrows
    .filter(arrow => arrow.kind !== 'data')
    .map((arrow, index, arrows) => {
      const [from, to] = [all.get(arrow.from)!, all.get(arrow.to)!];
      if (rects.has(arrow.from) && rects.has(arrow.to)) return upwards(arrow, from, to);
      if (Math.abs(centre(from).y - centre(to).y) < 1) return across(arrow, from, to, boxes);
      const earlier = arrows.slice(0, index).filter(other => other.kind === 'writes').length;
      return bending(arrow, from, to, boxes, earlier);
    });
  return { rects, routes };
}

const edge = (rect: Rect, side: Side) => (side > 0 ? right(rect) : rect.x);
const towards = (from: Rect, to: Rect): Side => (centre(to).x > centre(from).x ? 1 : -1);

/** Whether another box stands on that side of `rect`, in its row. */
function isBlocked(rect: Rect, side: Side, boxes: Rect[]): boolean {
  const { y } = centre(rect);
  return boxes.some(
    other => other !== rect && other.y < y && y < bottom(other) && towards(rect, other) === side,
  );
}

function caption(arrow: Arrow, middle: (width: number) => Point): Rect | undefined {
  const width = textWidth(arrow.label ?? '', 'note');
  return arrow.label ? around(middle(width), { width, height: 14 }) : undefined;
}

/** Leaves a box sideways, or through the gap above its row if a neighbour is in the way. */
function leave(from: Rect, side: Side, boxes: Rect[]): { path: string; y: number } {
  const x = edge(from, side);
  const { y } = centre(from);
  if (!isBlocked(from, side, boxes)) return { path: `M${x},${y}`, y };
  const gap = from.y - 12;
  return { path: `M${x - side * 30},${from.y} q0,-12 ${side * 12},-12`, y: gap };
}

function across(arrow: Arrow, from: Rect, to: Rect, boxes: Rect[]): Route {
  const side = towards(from, to);
  const start = leave(
    from,
    side,
    boxes.filter(box => side * edge(box, side) < side * centre(to).x),
  );
  const tip = { x: edge(to, -side as Side), y: centre(to).y };
  const base = { x: tip.x - side * ARROWHEAD, y: tip.y };
  const turn = base.x - side * BEND;
  return {
    arrow,
    path: `${start.path} H${turn} C${base.x},${start.y} ${turn},${base.y} ${base.x},${base.y}`,
    base,
    tip,
    label: caption(arrow, width => ({ x: tip.x - side * (width / 2 + 12), y: start.y - 11 })),
  };
}

function upwards(arrow: Arrow, from: Rect, to: Rect): Route {
  const { x } = centre(to);
  const tip = { x, y: bottom(to) };
  const base = { x, y: tip.y + ARROWHEAD };
  return {
    arrow,
    path: `M${x},${from.y} V${base.y}`,
    base,
    tip,
    label: caption(arrow, width => ({ x: x + 8 + width / 2, y: (from.y + base.y) / 2 })),
  };
}

/** Out of a writer in the graph, and up to the tensor. Each later one takes a wider track. */
function bending(arrow: Arrow, from: Rect, to: Rect, boxes: Rect[], track: number): Route {
  const side = towards(from, to);
  const start = leave(from, side, boxes);
  const below = centre(from).y > centre(to).y ? 1 : -1;
  const tip = { x: centre(to).x + side * 14 * track, y: below > 0 ? bottom(to) : to.y };
  const base = { x: tip.x, y: tip.y + below * ARROWHEAD };
  const radius = Math.min(2 * BEND, Math.abs(start.y - base.y));
  const corner = `Q${tip.x},${start.y} ${tip.x},${start.y - below * radius}`;
  return {
    arrow,
    path: `${start.path} H${tip.x - side * radius} ${corner} V${base.y}`,
    base,
    tip,
    label: caption(arrow, width => ({ x: tip.x - (side * width) / 2, y: start.y + below * 12 })),
  };
}
