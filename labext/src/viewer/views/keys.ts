/** The keys that work anywhere in the viewer, and ↑ and ↓ within its lists. */
import type { ViewerState } from '../state';

const PASSED_TO_HOST = ['Escape', 'Tab'];

export function handleKey(state: ViewerState, root: HTMLElement, event: KeyboardEvent): void {
  const { key } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && key === 'Enter')) return;
  const typing = (event.target as Element).matches('input, select');
  const action = event.defaultPrevented || typing ? undefined : actionFor(state, root, key);
  if (action) {
    action();
    event.preventDefault();
  }
  // A notebook takes plain keys as commands: `d` twice would delete the cell.
  if (event.defaultPrevented || !PASSED_TO_HOST.includes(key)) event.stopPropagation();
}

function actionFor(state: ViewerState, root: HTMLElement, key: string): (() => void) | undefined {
  const presenting = state.presenting.value;
  switch (key.length === 1 ? key.toLowerCase() : key) {
    case 'ArrowRight':
      return () => state.turnStep(1);
    case 'ArrowLeft':
      return () => state.turnStep(-1);
    // A presenter's clicker sends these.
    case 'PageDown':
      return presenting ? () => state.turnStep(1) : undefined;
    case 'PageUp':
      return presenting ? () => state.turnStep(-1) : undefined;
    case 'Home':
      return () => state.goToStep(0);
    case 'End':
      return () => state.leaveReplay();
    case 'k':
      return () => state.togglePlay();
    case 'n':
      return () => state.turnFinding(1);
    case 'p':
      return () => state.turnFinding(-1);
    case 'f':
      return () => (state.aim.value = { kind: 'fit' });
    case '0':
      return () => state.focus();
    case 'r':
      return presenting ? () => state.conceal(!state.concealed.value) : undefined;
    case '/':
      return () => root.querySelector<HTMLElement>('.gw-search input')?.focus();
    case 'Escape':
      if (state.selection.value) return () => state.select(null);
      return presenting ? () => (state.presenting.value = false) : undefined;
  }
}

/** Makes a long list one tab stop: ↑ and ↓ move among its `data-rove` items. */
export function rove(event: KeyboardEvent): void {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!by || event.shiftKey) return;
  const items = [...(event.currentTarget as Element).querySelectorAll<HTMLElement>('[data-rove]')];
  const next = items[items.indexOf(event.target as HTMLElement) + by] as HTMLElement | undefined;
  next?.focus({ preventScroll: next instanceof SVGElement });
  event.preventDefault();
}

/** Scrolls `pane`, and never the page around it, until `item` is in sight. */
export function scrollWithin(pane: HTMLElement | null, item: Element | null | undefined): void {
  if (!pane || !item) return;
  const [outer, inner] = [pane.getBoundingClientRect(), item.getBoundingClientRect()];
  if (inner.top >= outer.top + inner.height && inner.bottom <= outer.bottom) return;
  pane.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
}
