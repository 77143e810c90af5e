/** The viewer's one entry point, for every host. */
import { Component, render, type ComponentChildren } from 'preact';
import type { Host } from './host';
import { pageLabels } from './labels';
import { warmUp } from './layout/engine';
import { textWidth } from './layout/measure';
import { readReport, UnreadableReport } from './read';
import { ViewerState } from './state';
import { installStyles } from './style/install';
import { StateContext } from './views/context';
import { Viewer } from './views/Viewer';

export interface Mounted {
  /** Null if the report could not be read, and the container says why. */
  state: ViewerState | null;
  dispose(): void;
}

/** Does ahead of need what the first report on a page would wait for. */
export function prepare(host: Pick<Host, 'loadEngine'>): Promise<void> {
  // The browser loads its fonts and number formats on first use.
  textWidth((0).toLocaleString('en'), 'title');
  return warmUp(host);
}

/** Draws a report, given as data or as JSON text. */
export async function mount(container: HTMLElement, data: unknown, host: Host): Promise<Mounted> {
  installStyles(container);
  const dispose = () => render(null, container);
  let state;
  try {
    state = new ViewerState(await readReport(data), host);
  } catch (error) {
    render(<Failure error={error} />, container);
    return { state: null, dispose };
  }
  render(
    <Boundary>
      <StateContext.Provider value={state}>
        <Viewer />
      </StateContext.Provider>
    </Boundary>,
    container,
  );
  return { state, dispose };
}

function Failure({ error }: { error: unknown }) {
  const labels = pageLabels();
  const reason =
    error instanceof UnreadableReport ? error.message : labels.drawingFailed(String(error));
  return (
    <div class="gradwatch gw-failure" role="alert">
      <strong>{labels.unreadable}</strong> {reason}
    </div>
  );
}

class Boundary extends Component<{ children: ComponentChildren }, { error?: unknown }> {
  static override getDerivedStateFromError = (error: unknown) => ({ error });

  render() {
    return this.state.error ? <Failure error={this.state.error} /> : this.props.children;
  }
}
