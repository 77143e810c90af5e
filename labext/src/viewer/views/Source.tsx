import { useLayoutEffect, useMemo, useRef } from 'preact/hooks';
import { markedPlaces } from '../model/places';
import { lineKey, type Tables } from '../model/tables';
import type { Saved, Site } from '../report';
import { useLabels, useViewer } from './context';
import { rove, scrollWithin } from './keys';
import { Code, PlaceNumber, Values } from './parts';

const VALUES_PER_STEP = 2;

/** The cells that ran, and those lines of files on which something happened. */
export function Source() {
  const state = useViewer();
  const { tables, report } = state;
  const pane = useRef<HTMLDivElement>(null);
  const listings = useMemo(() => report.sources.map((_, id) => listing(tables, id)), [tables]);
  const moment = state.moment.value;
  const { lines } = state.highlight.value;
  const now = moment.step === null ? undefined : tables.site(report.steps[moment.step].site);
  const places = markedPlaces(state.finding.value).filter(place => moment.reached(place.step));

  const scrollTo = (selector: string) =>
    scrollWithin(pane.current, pane.current?.querySelector(selector));
  useLayoutEffect(
    () => scrollTo(now ? '[aria-current]' : places.length ? '[data-place]' : 'button'),
    [now],
  );
  useLayoutEffect(() => scrollTo('[aria-pressed="true"]'), [lines]);

  const firstActive = listings.flat().find(site => tables.activeLines.has(lineKey(site)));
  const row = (site: Site) => {
    const key = lineKey(site);
    const here = places.filter(place => place.site && lineKey(place.site) === key);
    const jump = () => state.host.jump && void state.jump(site);
    const content = (
      <>
        <span class="gw-gutter">{site.line}</span>
        <span class="gw-line-text">
          {here[0]?.site ? <Code site={here[0].site} indented /> : site.code}
        </span>
        {here.map(place => (
          <PlaceNumber number={place.number} />
        ))}
      </>
    );
    if (!tables.activeLines.has(key))
      return (
        <div class="gw-line" onDblClick={jump}>
          {content}
        </div>
      );
    return (
      <button
        class="gw-line"
        data-rove
        data-place={here[0]?.number}
        tabIndex={site === firstActive ? 0 : -1}
        aria-pressed={lines.has(key)}
        aria-current={now && lineKey(now) === key ? 'step' : undefined}
        onClick={() => state.selectLine(site)}
        onDblClick={jump}
      >
        {content}
      </button>
    );
  };
  return (
    <div class="gw-source" ref={pane} onKeyDown={rove}>
      {listings.map(
        (sites, id) =>
          sites.length > 0 && (
            <div>
              <div class="gw-source-label" title={report.sources[id].path}>
                {report.sources[id].label}
              </div>
              {sites.map(row)}
            </div>
          ),
      )}
    </div>
  );
}

function listing({ report, activeLines }: Tables, source: number): Site[] {
  const active = [...activeLines.values()]
    .map(id => report.sites[id])
    .filter(site => site.source === source);
  const { text } = report.sources[source];
  if (text === undefined || !active.length) return active.sort((a, b) => a.line - b.line);
  return text
    .trimEnd()
    .split('\n')
    .map((code, index) => ({ source, line: index + 1, code }));
}

const changedAt = (saved: Saved, step: number) => saved.changes?.some(one => one.step === step);

/** A stale tensor's values at a step. The first release kept only the last ones. */
function valuesAt(saved: Saved, step: number): string | undefined {
  if (saved.stale_at === undefined || step < saved.stale_at) return undefined;
  if (!saved.changes || saved.read_at?.includes(step)) return saved.found_values;
  return saved.changes.findLast(one => one.step <= step)?.values;
}

/** With `--values`: what the current step saves, spoils or reads. */
export function StepValues() {
  const labels = useLabels();
  const { report, tables, moment, concealed } = useViewer();
  const { step, current } = moment.value;
  if (step === null) return null;
  const saves = tables.savesOf
    .flat()
    .filter(({ saved }) => saved.values !== undefined)
    .filter(
      ({ node, saved }) => current.has(node) || saved.stale_at === step || changedAt(saved, step),
    )
    .sort((a, b) => Number('stale_at' in b.saved) - Number('stale_at' in a.saved));
  return (
    <>
      {saves.slice(0, VALUES_PER_STEP).map(({ saved }) => (
        <div class="gw-step-values">
          <code>{report.tensors[saved.tensor].name}</code>
          <Values
            values={saved.values}
            foundCaption={saved.read_at?.includes(step) ? undefined : labels.changedValues}
            found_values={concealed.value ? undefined : valuesAt(saved, step)}
          />
        </div>
      ))}
    </>
  );
}
