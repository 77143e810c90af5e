import { useLayoutEffect, useState } from 'preact/hooks';
import { layOut, type Layout } from '../../layout/layout';
import type { ViewerState } from '../../state';

/** The latest finished layout. The old one stays on screen while the next is worked out. */
export function useLayout(state: ViewerState): { layout?: Layout; error?: string } {
  const scene = state.scene.value;
  const [result, setResult] = useState<{ layout?: Layout; error?: string }>({});
  useLayoutEffect(() => {
    if (!scene.boxes.length) return setResult({});
    const request = new AbortController();
    layOut(scene, state.report.groups, state.host, request.signal).then(
      layout => request.signal.aborted || setResult({ layout }),
      (error: Error) =>
        request.signal.aborted || setResult(old => ({ ...old, error: error.message })),
    );
    return () => request.abort();
  }, [scene]);
  return result;
}
