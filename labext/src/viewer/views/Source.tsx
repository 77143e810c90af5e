import { useLayoutEffect, useMemo, useRef } from 'preact/hooks';
import { markedPlaces, PLACE_STYLES } from '../model/places';
import { lineKey, type Tables } from '../model/tables';
import type { Site } from '../report';
import { useViewer } from './context';
import { rove, scrollWithin } from './keys';
import { Code, PlaceNumber } from './parts';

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
  // The values of a step take their room from this pane.
  useLayoutEffect(() => {
    const observer = new ResizeObserver(() => scrollTo('[aria-current]'));
    observer.observe(pane.current!);
    return () => observer.disconnect();
  }, []);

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
          <PlaceNumber place={place} />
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
        data-place={here[0] && PLACE_STYLES[here[0].role]}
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
