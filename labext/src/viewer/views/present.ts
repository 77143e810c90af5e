import type { RefObject } from 'preact';
import { useLayoutEffect } from 'preact/hooks';
import type { ViewerState } from '../state';

/** Gives the viewer the whole screen while it presents, or the whole window if that is refused. */
export function usePresentation(state: ViewerState, ref: RefObject<HTMLElement>): void {
  const presenting = state.presenting.value;
  useLayoutEffect(() => {
    const root = ref.current;
    if (!presenting || !root) return;
    const onChange = () => {
      if (document.fullscreenElement !== root) state.presenting.value = false;
    };
    // A popover escapes the notebook's CSS containment, which traps `position: fixed`.
    const fillWindow = () => {
      if (!state.presenting.value) return;
      root.popover = 'manual';
      root.showPopover();
      root.focus();
    };
    root.addEventListener('fullscreenchange', onChange);
    root.focus({ preventScroll: true });
    if (document.fullscreenEnabled) root.requestFullscreen().catch(fillWindow);
    else fillWindow();
    state.focus();

    return () => {
      root.removeEventListener('fullscreenchange', onChange);
      if (document.fullscreenElement === root) void document.exitFullscreen();
      root.popover = null;
      root.parentElement?.style.removeProperty('min-height');
    };
  }, [presenting]);
}

export function startPresenting(state: ViewerState, root: HTMLElement): void {
  // If the output collapsed, the notebook would scroll and might take it off the page.
  root.parentElement?.style.setProperty('min-height', `${root.offsetHeight}px`);
  state.presenting.value = true;
}
