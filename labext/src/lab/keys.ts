import { belongsToViewer } from '../viewer/views/keys';

/** Ctrl+Z or Ctrl+Shift+Z, outside the viewer's own text fields. */
export function undoKeyOf(event: KeyboardEvent): 'undo' | 'redo' | undefined {
  const isZ = (event.ctrlKey || event.metaKey) && !event.altKey && event.key.toLowerCase() === 'z';
  if (!isZ || event.target instanceof HTMLInputElement) return undefined;
  return event.shiftKey ? 'redo' : 'undo';
}

/**
 * Keeps the application's shortcuts off the keys that a viewer uses, and only those, so that
 * Shift+Enter and Ctrl+S still work. Notebook 7 sees each key before the viewer can stop it.
 */
export function shieldViewerKeys(): void {
  const onKeyDown = (event: KeyboardEvent) => {
    const { target } = event;
    if (!(target instanceof Element)) return;
    const root = target.closest('.gradwatch');
    if (!root) return;
    // The notebook would undo typing in a cell that the user is not looking at.
    const isTaken = belongsToViewer(root, event) || undoKeyOf(event) !== undefined;
    // On the target itself, since the notebook's `:focus` selectors match before any ancestor.
    target.toggleAttribute('data-lm-suppress-shortcuts', isTaken);
  };
  window.addEventListener('keydown', onKeyDown, { capture: true });
}
