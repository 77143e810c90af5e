import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import { buildLane, laneOrder, type LaneEvent } from '../model/lanes';
import { nameEnd } from '../model/names';
import { PLACE_STYLES } from '../model/places';
import { unique } from '../model/tables';
import { useLabels, useViewer } from './context';
import { rove, scrollWithin } from './keys';

const LANES_AT_FIRST = 3;
const LANES_PRESENTED = 2;
const LANES_PER_PAGE = 40;
const NAME_LENGTH = 30;

const percent = (share: number) => `${100 * share}%`;
const stretch = ({ from, to }: { from: number; to: number }) => ({
  left: percent(from),
  width: percent(to - from),
});

export function Legend() {
  const labels = useLabels();
  return (
    <div class="gw-legend" aria-hidden="true">
      {Object.entries(labels.events).map(([kind, text]) => (
        <span>
          <i class="gw-glyph" data-event={kind} /> {text}
        </span>
      ))}
    </div>
  );
}

export function Lanes() {
  const labels = useLabels();
  const state = useViewer();
  const { tables } = state;
  const scale = state.scale.value;
  const pane = useRef<HTMLDivElement>(null);
  const [pages, setPages] = useState(0);
  const finding = state.finding.value;
  const order = useMemo(() => laneOrder(tables, finding), [finding]);
  const { tensors } = state.highlight.value;
  const step = state.step.value;
  useLayoutEffect(
    () => scrollWithin(pane.current, pane.current?.querySelector('[data-selected]')),
    [tensors],
  );
  if (!order.length) return <p class="gw-empty">{labels.noTensors}</p>;

  // Beside a finding, tensors that nothing wrote to would only distract.
  const written = order.filter(id => tables.writesTo[id].length).length;
  const atFirst = Math.min(
    state.presenting.value ? LANES_PRESENTED : LANES_AT_FIRST,
    (finding && written) || Infinity,
  );
  const first = order.slice(0, atFirst + pages * LANES_PER_PAGE);
  const shown = unique([...first, ...[...tensors].slice(0, LANES_AT_FIRST)]);
  return (
    <div class="gw-lanes" ref={pane} onKeyDown={rove}>
      <div class="gw-lane-stack">
        <div class="gw-scale" aria-hidden="true">
          {scale.phases().map(run => (
            <div data-phase={run.phase} style={stretch(run)}>
              <span>{labels.phases[run.phase]}</span>
            </div>
          ))}
          {step !== null && <i class="gw-playhead" style={{ left: percent(scale.at(step, 1)) }} />}
        </div>
        {shown.map((tensor, index) => (
          <Lane key={tensor} tensor={tensor} first={index === 0} />
        ))}
      </div>
      <div class="gw-lane-paging">
        {order.length > first.length && (
          <button class="gw-link" onClick={() => setPages(pages + 1)}>
            {labels.moreTensors(order.length - first.length)}
          </button>
        )}
        {pages > 0 && (
          <button class="gw-link" onClick={() => setPages(0)}>
            {labels.fewerTensors}
          </button>
        )}
      </div>
    </div>
  );
}

function Lane({ tensor, first }: { tensor: number; first: boolean }) {
  const labels = useLabels();
  const state = useViewer();
  const { tables, report } = state;
  const finding = state.finding.value;
  const moment = state.moment.value;
  const scale = state.scale.value;
  const { events, bands } = useMemo(
    () => buildLane(tables, tensor, finding, scale),
    [finding, scale],
  );
  const { name, within, aliases = [] } = report.tensors[tensor];
  const selected = state.highlight.value.tensors.has(tensor);
  const version = tables.versionAt(tensor, moment.step);
  // A band of crowded writes has the version of its last, which a replay may not have reached.
  const soFar = (band: number) => (moment.step === null ? band : Math.min(band, version));
  const now = moment.step === null ? 1 : scale.at(moment.step, 1);
  const notes = (module: string | undefined) =>
    [
      module && labels.within(module),
      aliases.length && labels.alsoKnownAs(unique(aliases.map(alias => alias.name)).join(', ')),
    ].filter(Boolean);
  return (
    <div
      class="gw-lane"
      role="group"
      aria-label={name}
      data-lane={tensor}
      data-selected={selected || undefined}
    >
      <button
        class="gw-lane-name"
        data-rove
        tabIndex={first ? 0 : -1}
        title={[name, ...notes(within)].join(', ')}
        aria-pressed={selected}
        onClick={() => state.select({ kind: 'tensor', id: tensor })}
      >
        {nameEnd(name, NAME_LENGTH)}{' '}
        <span class="gw-muted">
          {notes(within && nameEnd(within, NAME_LENGTH - 10)).join(', ')}
        </span>
      </button>
      <div class="gw-track">
        {bands
          .filter(band => moment.reached(band.step))
          .map(band => (
            <div
              class="gw-band"
              data-harmful={band.harmful || undefined}
              style={stretch({ from: band.from, to: Math.min(band.to, now) })}
            >
              <span>
                {labels.version(soFar(band.version))} <span>{band.by}</span>
              </span>
            </div>
          ))}
        {events
          .filter(event => moment.reached(event.step))
          .map(event => (
            <Mark event={event} tensorName={name} />
          ))}
      </div>
      <span class="gw-counter">{labels.version(version)}</span>
    </div>
  );
}

function Mark({ event, tensorName }: { event: LaneEvent; tensorName: string }) {
  const labels = useLabels();
  const state = useViewer();
  const { nodes, operations } = state.highlight.value;
  const { kind, targets, place, harmful } = event;
  const versions =
    kind === 'write'
      ? labels.versionChange(event.before, event.version)
      : labels.version(event.version);
  const description = [
    labels.event({
      tensor: tensorName,
      what: labels.events[kind],
      by: event.by,
      version: versions,
      step: event.step + 1,
    }),
    targets.length > 1 && labels.times(targets.length),
    harmful && labels.alarms[kind === 'write' ? 'write' : 'save'],
  ]
    .filter(Boolean)
    .join(' ');
  return (
    <button
      class="gw-mark"
      data-rove
      data-mark={kind}
      data-numbered={place?.number}
      tabIndex={-1}
      style={{ left: percent(event.at) }}
      title={description}
      aria-label={description}
      aria-pressed={targets.some(({ id }) => (kind === 'write' ? operations : nodes).has(id))}
      onClick={() => state.select(targets[0])}
    >
      {place ? (
        <span class="gw-number" data-place={PLACE_STYLES[place.role]}>
          {place.number}
        </span>
      ) : (
        <i class="gw-glyph" data-event={kind} data-harmful={harmful || undefined} />
      )}
    </button>
  );
}
