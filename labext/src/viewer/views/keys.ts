/** The keys that work anywhere in the viewer, and ↑ and ↓ within its lists. */
import type { ViewerState } from '../state';

/** Plain keys are the viewer's. Escape is too, while it has something to close. */
export function belongsToViewer(root: Element, event: KeyboardEvent): boolean {
  const { key, ctrlKey, metaKey, altKey, shiftKey } = event;
  if (ctrlKey || metaKey || altKey || (shiftKey && key === 'Enter')) return false;
  return key !== 'Escape' || root.matches('[data-presenting], :has(.gw-details, input:focus)');
}

export function handleKey(state: ViewerState, root: HTMLElement, event: KeyboardEvent): void {
  if (!belongsToViewer(root, event)) return;
  // A notebook takes plain keys as commands: `d` twice would delete the cell.
  event.stopPropagation();
  const target = event.target as Element;
  const isSlider = target.matches('[type=range]');
  const isSliderKey = isSlider && /^(Arrow|Home|End)/.test(event.key);
  const isTyping = target.matches('[type=search], select') && !/^(Escape|Page)/.test(event.key);
  if (event.defaultPrevented || isSliderKey || isTyping) return;
  const action = actionFor(state, root, event.key, isSlider);
  if (!action) return;
  action();
  event.preventDefault();
}

function actionFor(
  state: ViewerState,
  root: HTMLElement,
  key: string,
  isSlider: boolean,
): (() => void) | undefined {
  const presenting = state.presenting.value;
  switch (key.length === 1 ? key.toLowerCase() : key) {
    case 'ArrowRight':
      return () => state.turnStep(1);
    case 'ArrowLeft':
      return () => state.turnStep(-1);
    // A presenter's clicker sends these. The slider itself would take Page Down to mean back.
    case 'PageDown':
      return presenting || isSlider ? () => state.turnStep(1) : undefined;
    case 'PageUp':
      return presenting || isSlider ? () => state.turnStep(-1) : undefined;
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
      return state.canConceal ? () => state.conceal(!state.concealed.value) : undefined;
    case '/':
      return () => root.querySelector<HTMLElement>('.gw-search input')?.focus();
    case 'Escape':
      if (state.selection.value) return () => state.select(null);
      if (presenting) return () => (state.presenting.value = false);
      return () => root.focus({ preventScroll: true });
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
