import { belongsToViewer } from '../viewer/views/keys';

/**
 * Keeps the application's shortcuts off the keys that a viewer uses, and only those, so that
 * Shift+Enter and Ctrl+S still work. Notebook 7 sees each key before the viewer can stop it.
 */
export function shieldViewerKeys(): void {
  const onKeyDown = (event: KeyboardEvent) => {
    const { target } = event;
    if (!(target instanceof Element)) return;
    const root = target.closest('.gradwatch');
    // On the target itself, since the notebook's `:focus` selectors match before any ancestor.
    if (root) target.toggleAttribute('data-lm-suppress-shortcuts', belongsToViewer(root, event));
  };
  window.addEventListener('keydown', onKeyDown, { capture: true });
}
