/** The frames, arrows and boxes of a layout, as SVG. */
import { centre, type Point, type Rect } from '../../layout/geometry';
import type { Layout, Route } from '../../layout/layout';
import { clip, FONTS, titleFont, type Font } from '../../layout/measure';
import { frameTitle } from '../../model/names';
import { PLACE_STYLES } from '../../model/places';
import { groupKey, type Box } from '../../model/scene';
import type { Place } from '../../report';
import type { ViewerState } from '../../state';
import { useLabels, useViewer } from '../context';

export function Picture({ layout }: { layout: Layout }) {
  const state = useViewer();
  const { scene, rects, routes } = layout;
  const moment = state.moment.value;
  const present = scene.boxes.filter(box => moment.progress(box) !== 'future');
  const presentKeys = new Set(present.map(box => box.key));
  const presentFrames = new Set(present.flatMap(box => state.tables.groupPath(box.frame)));
  const isDue = ({ arrow }: Route) =>
    presentKeys.has(arrow.from) &&
    presentKeys.has(arrow.to) &&
    (arrow.kind !== 'writes' || moment.place('write') !== undefined);
  const arrows = (ofData: boolean) =>
    routes
      .filter(route => (route.arrow.kind === 'data') === ofData && isDue(route))
      .map(route => <ArrowShape route={route} />);
  // Document order is the order of the ↑ and ↓ keys.
  const keys = [...rects.keys()].sort(
    (a, b) => rects.get(a)!.y - rects.get(b)!.y || rects.get(a)!.x - rects.get(b)!.x,
  );
  const boxes = new Map(scene.boxes.map(box => [box.key, box]));
  const frames = new Map(scene.frames.map(frame => [groupKey(frame), frame]));
  const entry = (present.find(box => box.role === 'saved') ?? present.at(0))?.key;
  return (
    <>
      <g>
        {scene.frames.map(frame => (
          <rect
            key={frame}
            class="gw-frame"
            rx={8}
            {...rects.get(groupKey(frame))}
            data-even={state.tables.groupPath(frame).length % 2 === 0 || undefined}
            data-future={!presentFrames.has(frame) || undefined}
          />
        ))}
      </g>
      <g>{arrows(true)}</g>
      <g>
        {keys.map(key => {
          const [box, frame, rect] = [boxes.get(key), frames.get(key)!, rects.get(key)!];
          if (box) return <BoxShape key={key} box={box} rect={rect} isEntry={key === entry} />;
          return presentFrames.has(frame) && <FrameTitle key={key} group={frame} rect={rect} />;
        })}
      </g>
      <g>{arrows(false)}</g>
    </>
  );
}

function Label(props: Point & { text: string; font: Font; class?: string; anchor?: 'start' }) {
  const { size, weight } = FONTS[props.font];
  return (
    <text
      class={props.class}
      x={props.x}
      y={props.y + size * 0.35}
      font-size={size}
      font-weight={weight}
      text-anchor={props.anchor ?? 'middle'}
    >
      {clip(props.text, props.font)}
    </text>
  );
}

function ArrowShape({ route: { arrow, path, base, tip, label } }: { route: Route }) {
  const angle = (Math.atan2(tip.y - base.y, tip.x - base.x) * 180) / Math.PI;
  return (
    <g class="gw-arrow" data-arrow={arrow.kind}>
      <path class="gw-shaft" d={path} />
      <path
        class="gw-head"
        d={arrow.kind === 'data' ? 'M0,0 -8,-3.2V3.2z' : 'M0,0 -10,-4.5V4.5z'}
        transform={`translate(${tip.x},${tip.y}) rotate(${angle})`}
      />
      {label && <Label {...centre(label)} text={arrow.label ?? ''} font="note" />}
    </g>
  );
}

function FrameTitle({ group, rect }: { group: number; rect: Rect }) {
  const state = useViewer();
  const { label, detail } = state.report.groups[group];
  return (
    <g
      class="gw-frame-title"
      transform={`translate(${rect.x},${rect.y})`}
      role="button"
      aria-expanded="true"
      aria-label={`${label}, ${detail}`}
      data-key={groupKey(group)}
      data-rove
      tabindex={-1}
      onClick={() => state.toggleGroup(group)}
    >
      <title>{`${label}\n${detail}`}</title>
      <rect class="gw-ring" width={rect.width} height={22} rx={8} />
      <path class="gw-caret" d="M8,9h8l-4,6z" />
      <Label
        x={21}
        y={12}
        text={frameTitle(state.report.groups[group], state.tables.labels)}
        font="note"
        anchor="start"
      />
    </g>
  );
}

function BoxShape({ box, rect, isEntry }: { box: Box; rect: Rect; isEntry: boolean }) {
  const labels = useLabels();
  const state = useViewer();
  const moment = state.moment.value;
  const progress = moment.progress(box);
  const { width, height } = rect;
  const radius = box.kind === 'tensor' ? height / 2 : 6;
  const transform = `translate(${rect.x},${rect.y})`;
  if (progress === 'future') {
    return (
      <rect class="gw-ghost" transform={transform} width={width} height={height} rx={radius} />
    );
  }

  const written = moment.place('write');
  const role = box.role === 'saved' || written ? box.role : undefined;
  const title = (state.forwardNames.value && box.forwardTitle) || box.title;
  const subtitle = box.kind === 'tensor' ? tensorCaption(state, box) : box.subtitle;
  const opening = role === 'saved' ? moment.place('saved') : role === 'write' ? written : undefined;
  const closing = role === 'saved' ? moment.place('backward') : undefined;
  const stale = role !== 'saved' && moment.step === null ? box.stale : 0;
  const outcome = progress === 'visited' || progress === 'failed' ? progress : undefined;
  const isOfAWrite = ['error', 'silent', 'latent'].includes(state.finding.value?.kind ?? '');
  const description = [
    box.kind === 'group' ? state.report.groups[box.id].label : title,
    subtitle,
    (role === 'saved' || role === 'write') && (isOfAWrite ? labels.roles[role] : opening?.title),
    stale && labels.staleInside(stale),
    outcome && labels.progress[outcome],
  ].filter(Boolean);
  const selected = isSelected(state, box);
  const middle = width / 2 + (box.kind === 'group' ? 6 : 0);
  return (
    <g
      class="gw-box"
      transform={transform}
      role="button"
      aria-label={description.join(', ')}
      aria-expanded={box.kind === 'group' ? false : undefined}
      aria-pressed={box.kind === 'group' ? undefined : selected}
      data-key={box.key}
      data-node={box.kind === 'tensor' ? undefined : box.key}
      data-tensor={box.kind === 'tensor' ? box.id : undefined}
      data-kind={box.kind}
      data-role={role}
      data-progress={progress}
      data-stale={(box.kind === 'tensor' && written !== undefined) || undefined}
      data-selected={selected || undefined}
      data-rove
      tabindex={isEntry ? 0 : -1}
      onClick={() => activate(state, box)}
    >
      <title>{description.join('\n')}</title>
      <rect class="gw-ring" x={-4} y={-4} width={width + 8} height={height + 8} rx={radius + 4} />
      <rect class="gw-face" width={width} height={height} rx={radius} />
      {box.kind === 'group' && <path class="gw-caret" d="M10,8v8l6,-4z" />}
      <Label x={middle} y={subtitle ? 14 : height / 2} text={title} font={titleFont(box)} />
      {subtitle && <Label class="gw-note" x={middle} y={30} text={subtitle} font="note" />}
      {opening && <PlaceBadge x={0} place={opening} />}
      {closing && <PlaceBadge x={width} place={closing} />}
      {stale > 0 && <Badge x={width} y={0} kind="stale" text={stale > 1 ? `! ${stale}` : '!'} />}
      {outcome && (
        <Badge x={width} y={height} kind={outcome} text={outcome === 'failed' ? '✕' : '✓'} />
      )}
    </g>
  );
}

function PlaceBadge({ x, place }: { x: number; place: Place }) {
  return <Badge x={x} y={0} kind={PLACE_STYLES[place.role]} text={String(place.number)} />;
}

function Badge({ x, y, kind, text }: Point & { kind: string | number; text: string }) {
  const width = 13 + 7 * text.length;
  return (
    <g class="gw-badge" data-badge={kind} transform={`translate(${x},${y})`}>
      <rect x={-width / 2} y={-10} width={width} height={20} rx={kind === 'stale' ? 5 : 10} />
      <Label x={0} y={0} text={text} font="strong" />
    </g>
  );
}

/** During a replay the tensor shows its counter, until the finding's own caption comes true. */
function tensorCaption(state: ViewerState, box: Box): string {
  const moment = state.moment.value;
  const saved = state.finding.value?.saved.version ?? null;
  const now = state.tables.versionAt(box.id, moment.step);
  const isSilent = now === saved && moment.place('write');
  return moment.step === null || saved === null || isSilent
    ? box.subtitle
    : state.tables.labels.savedAndNow({ saved, now });
}

function isSelected(state: ViewerState, box: Box): boolean {
  const { nodes, operations } = state.highlight.value;
  const selection = state.selection.value;
  if (box.kind === 'tensor') return selection?.kind === 'tensor' && selection.id === box.id;
  return box.kind === 'writer' ? operations.has(box.id) : box.nodes.some(id => nodes.has(id));
}

function activate(state: ViewerState, { kind, id }: Box): void {
  if (kind === 'group') return state.toggleGroup(id);
  if (kind !== 'writer') return state.select({ kind, id });
  const site = state.finding.value?.writes[0].site;
  if (id >= 0) state.select({ kind: 'operation', id });
  else if (site) state.selectLine(site);
}
