import type { RefObject } from 'preact';
import { useLayoutEffect } from 'preact/hooks';

/**
 * Keeps the keyboard in the viewer when a redraw takes the focused element away. It goes to the
 * element with the same `data-key`, as when a module is folded, or else to the viewer itself.
 */
export function useFocusKeeper(ref: RefObject<HTMLElement>): void {
  useLayoutEffect(() => {
    const root = ref.current!;
    let focused: HTMLElement | undefined;
    const isGone = (element: HTMLElement) => !element.checkVisibility({ visibilityProperty: true });
    root.addEventListener('focusin', event => (focused = event.target as HTMLElement));
    root.addEventListener('focusout', event => {
      // Later, because an element that is being removed may still be there during this event.
      queueMicrotask(() => {
        if (focused === event.target && !isGone(focused)) focused = undefined;
      });
    });
    const observer = new MutationObserver(() => {
      if (!focused || !isGone(focused)) return;
      const { key } = focused.dataset;
      const successor = key ? root.querySelector<HTMLElement>(`[data-key="${key}"]`) : null;
      const isAdrift = [focused, document.body].includes(document.activeElement as HTMLElement);
      focused = undefined;
      if (isAdrift) (successor ?? root).focus({ preventScroll: true });
    });
    observer.observe(root, { childList: true, subtree: true });
    return () => observer.disconnect();
  }, []);
}
