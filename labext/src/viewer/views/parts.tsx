/** Small pieces that several views share. */
import type { ComponentChildren } from 'preact';
import { PLACE_STYLES } from '../model/places';
import { splitProse } from '../model/prose';
import { lineKey } from '../model/tables';
import type { Place, Prose, Quote, Site } from '../report';
import { useLabels, useViewer } from './context';

/** Code up to this length stays on one line. */
const UNBROKEN_CODE = 28;

export function Sentence({ text }: { text: Prose }) {
  return (
    <>
      {splitProse(text).map(part =>
        part.code ? (
          <code class={part.text.length <= UNBROKEN_CODE ? 'gw-unbroken' : undefined}>
            {part.text}
          </code>
        ) : (
          withUnbrokenVersions(part.text)
        ),
      )}
    </>
  );
}

/** Keeps `0 → 1` on one line. */
function withUnbrokenVersions(text: string) {
  return text
    .split(/(\d+ → \d+)/)
    .map((piece, index) => (index % 2 ? <span class="gw-unbroken">{piece}</span> : piece));
}

export function PlaceNumber({ place }: { place: Place }) {
  return (
    <span class="gw-number" data-place={PLACE_STYLES[place.role]}>
      {place.number}
    </span>
  );
}

/** A site's line with its expression underlined. */
export function Code({ site, indented = false }: { site: Site; indented?: boolean }) {
  const characters = [...site.code.trimEnd()];
  const first = Math.max(0, site.code.search(/\S/));
  const [start, end] = site.span ?? [first, characters.length];
  const slice = (from: number, to?: number) => characters.slice(from, to).join('');
  return (
    <>
      {slice(indented ? 0 : first, start)}
      <u>{slice(start, end)}</u>
      {slice(end)}
    </>
  );
}

/** A line of source that selects what happened on it. */
export function CodeLine({ site, quote }: { site: Site; quote?: Quote['role'] }) {
  const state = useViewer();
  return (
    <button
      class="gw-code"
      data-quote={quote}
      aria-pressed={state.highlight.value.lines.has(lineKey(site))}
      onClick={() => state.selectLine(site)}
    >
      <Code site={site} />
    </button>
  );
}

/** Where a site is: a link where the host has editors. */
export function Location({ site, tabIndex }: { site: Site; tabIndex?: number }) {
  const labels = useLabels();
  const state = useViewer();
  const source = state.report.sources[site.source];
  const text = labels.location({ source: source.label, line: site.line });
  if (!state.host.jump || state.presenting.value) {
    return (
      <span class="gw-location" title={source.path}>
        {text}
      </span>
    );
  }
  return (
    <button
      class="gw-location gw-link"
      tabIndex={tabIndex}
      title={source.path}
      aria-label={labels.jumpTo(text)}
      onClick={event => {
        event.stopPropagation();
        void state.jump(site);
      }}
    >
      {text}
    </button>
  );
}

const ICONS = {
  previous: 'M10 3 5 8l5 5',
  next: 'm6 3 5 5-5 5',
  close: 'm4 4 8 8m0-8-8 8',
  plus: 'M3 8h10M8 3v10',
  minus: 'M3 8h10',
  check: 'm3.5 8.5 3 3 6-7',
  alarm: 'M8 3.5v5.5M8 12.2v.3',
  unknown: 'M5.5 6a2.5 2.5 0 1 1 3.7 2.2C8.4 8.6 8 9 8 9.7M8 12.5v.2',
};

export function Icon({ name }: { name: keyof typeof ICONS }) {
  return (
    <svg class="gw-icon" viewBox="0 0 16 16" aria-hidden="true">
      <path d={ICONS[name]} />
    </svg>
  );
}

export function IconButton(props: {
  icon: keyof typeof ICONS;
  label: string;
  onClick: () => void;
}) {
  return (
    <button
      class="gw-button gw-square"
      aria-label={props.label}
      title={props.label}
      onClick={props.onClick}
    >
      <Icon name={props.icon} />
    </button>
  );
}

export function Tabs<Key extends string>(props: {
  label: string;
  tabs: Record<Key, string>;
  current: Key;
  onChoose: (key: Key) => void;
  children?: ComponentChildren;
}) {
  return (
    <div class="gw-tabs">
      <div role="tablist" aria-label={props.label}>
        {(Object.keys(props.tabs) as Key[]).map(key => (
          <button
            role="tab"
            aria-selected={key === props.current}
            onClick={() => props.onChoose(key)}
          >
            {props.tabs[key]}
          </button>
        ))}
      </div>
      {props.children}
    </div>
  );
}
