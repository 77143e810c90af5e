import { useMemo, useRef } from 'preact/hooks';
import { FONT_FAMILY } from '../../layout/measure';
import { useLabels, useViewer } from '../context';
import { Details } from '../Details';
import { rove } from '../keys';
import { IconButton } from '../parts';
import { exportPicture, type Format } from './export';
import { Picture } from './Picture';
import { Search } from './Search';
import { useCamera } from './useCamera';
import { useLayout } from './useLayout';

const ZOOM_STEP = 1.25;
const PAN_KEYS: Partial<Record<string, [number, number]>> = {
  ArrowLeft: [60, 0],
  ArrowRight: [-60, 0],
  ArrowUp: [0, 60],
  ArrowDown: [0, -60],
};

export function GraphPane() {
  const labels = useLabels();
  const state = useViewer();
  const svg = useRef<SVGSVGElement>(null);
  const picture = useRef<SVGGElement>(null);
  const { layout, error } = useLayout(state);
  const camera = useCamera(state, layout, svg, picture);
  const drawn = useMemo(() => layout && <Picture layout={layout} />, [layout]);
  const scene = state.scene.value;
  const selection = state.selection.value;
  const isEmpty = !scene.boxes.length;
  const isBusy = !isEmpty && !error && layout?.scene !== scene;

  const onKeyDown = (event: KeyboardEvent) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { key, shiftKey } = event;
    const pan = shiftKey && PAN_KEYS[key];
    if (pan) camera.current?.panBy(...pan);
    else if (key === '+' || key === '=') camera.current?.zoomBy(ZOOM_STEP);
    else if (key === '-') camera.current?.zoomBy(1 / ZOOM_STEP);
    else if ((key === 'Enter' && !shiftKey) || key === ' ') {
      event.target?.dispatchEvent(new MouseEvent('click', { bubbles: true }));
    } else return rove(event);
    event.preventDefault();
  };
  const onFocusIn = (event: FocusEvent) => {
    const target = event.target as SVGElement;
    const rect = layout?.rects.get(target.dataset.key ?? '');
    // With no related target, the focus is only being restored after a redraw.
    if (!rect || !event.relatedTarget || !target.matches(':focus-visible')) return;
    camera.current?.show([{ ...rect, height: Math.min(rect.height, 60) }]);
  };
  const save = (format: Format) => {
    if (!layout || !picture.current) return;
    exportPicture(picture.current, layout.bounds, format).catch((failure: Error) => {
      state.complaint.value = labels.exportFailed(failure.message);
    });
  };

  const message = error
    ? labels.layoutFailed(error)
    : isEmpty
      ? labels.emptyGraph
      : isBusy && labels.layingOut;
  return (
    <div class="gw-graph-pane">
      <div class="gw-toolbar gw-graph-choices">
        {!state.concealed.value && <Search />}
        <BackwardChoice />
        <button
          class="gw-button"
          aria-pressed={state.forwardNames.value}
          onClick={() => (state.forwardNames.value = !state.forwardNames.value)}
        >
          {labels.forwardNames}
        </button>
      </div>
      <div class="gw-canvas">
        <svg
          ref={svg}
          class="gw-graph"
          role="group"
          aria-label={labels.graph}
          aria-busy={isBusy}
          tabindex={-1}
          onKeyDown={onKeyDown}
          onFocusIn={onFocusIn}
          onClick={event => event.target === svg.current && state.select(null)}
        >
          <g ref={picture} font-family={FONT_FAMILY}>
            {drawn}
          </g>
        </svg>
        {message && (
          <p
            class="gw-graph-message"
            role={error ? 'alert' : undefined}
            data-busy={isBusy || undefined}
          >
            {message}
          </p>
        )}
      </div>
      <div class="gw-toolbar gw-view-controls">
        {!state.concealed.value && (
          <button class="gw-button" title={labels.focusHint} onClick={() => state.focus()}>
            {labels.focus}
          </button>
        )}
        <button
          class="gw-button"
          title={labels.fitHint}
          onClick={() => (state.aim.value = { kind: 'fit' })}
        >
          {labels.fit}
        </button>
        <IconButton
          icon="minus"
          label={labels.zoomOut}
          onClick={() => camera.current?.zoomBy(1 / ZOOM_STEP)}
        />
        <IconButton
          icon="plus"
          label={labels.zoomIn}
          onClick={() => camera.current?.zoomBy(ZOOM_STEP)}
        />
        <span class="gw-hint">{labels.graphHint}</span>
        {(['SVG', 'PNG'] as const).map(format => (
          <button
            class="gw-button gw-export"
            aria-label={labels.exportAs(format)}
            title={labels.exportAs(format)}
            onClick={() => save(format)}
          >
            {format}
          </button>
        ))}
      </div>
      {selection && <Details selection={selection} />}
    </div>
  );
}

function BackwardChoice() {
  const labels = useLabels();
  const state = useViewer();
  const { report, tables } = state;
  const { backwards, nodes } = report;
  if (backwards.length < 2 && tables.graphOf(backwards.length ? 0 : null).size === nodes.length)
    return null;
  return (
    <select
      aria-label={labels.backwardChoice}
      title={labels.backwardChoice}
      value={state.backward.value ?? ''}
      onChange={({ currentTarget: { value } }) =>
        state.chooseBackward(value ? Number(value) : null)
      }
    >
      {backwards.map(({ label, site, count, failed_at }, id) => (
        <option value={id}>
          {[
            site !== undefined && labels.line(report.sites[site].line),
            failed_at !== undefined && labels.failedPass,
            label,
            count > 1 && labels.times(count),
          ]
            .filter(Boolean)
            .join(' · ')}
        </option>
      ))}
      <option value="">{labels.allNodes}</option>
    </select>
  );
}
