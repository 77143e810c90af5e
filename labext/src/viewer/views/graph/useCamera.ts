import type { RefObject } from 'preact';
import { useLayoutEffect, useRef } from 'preact/hooks';
import { faultRects, type Layout } from '../../layout/layout';
import type { Aim, ViewerState } from '../../state';
import { Camera } from './camera';

/** Points the camera where the state asks, as soon as the layout has caught up with the state. */
export function useCamera(
  state: ViewerState,
  layout: Layout | undefined,
  svg: RefObject<SVGSVGElement>,
  picture: RefObject<SVGGElement>,
): RefObject<Camera> {
  const camera = useRef<Camera>(null);
  const shown = useRef<{ layout: Layout; aim: Aim }>();
  const aim = state.aim.value;
  const isCurrent = layout?.scene === state.scene.value;

  useLayoutEffect(() => {
    const element = svg.current!;
    const made = (camera.current = new Camera(element, picture.current!));
    let width = 0;
    const observer = new ResizeObserver(() => {
      if (!shown.current || !made.hasRoom) return;
      const { layout, aim } = shown.current;
      picture.current?.classList.remove('gw-gliding');
      // The details panel changes only the height, and must not move what was just clicked.
      const reframes = !made.moved && (aim.kind !== 'show' || element.clientWidth !== width);
      width = element.clientWidth;
      if (reframes) follow(made, aim.kind === 'fit' ? aim : { kind: 'focus' }, layout);
      if (aim.kind === 'show' && (reframes || !made.moved)) follow(made, aim, layout);
    });
    observer.observe(element);
    return () => observer.disconnect();
  }, []);

  useLayoutEffect(() => {
    if (!layout || !isCurrent || !camera.current) return;
    const before = shown.current;
    shown.current = { layout, aim };
    if (!camera.current.hasRoom) return;
    const isNew = before?.layout !== layout;
    picture.current?.classList.toggle('gw-gliding', !isNew);
    // The old view means nothing in a new layout, unless something is held in place.
    if (isNew && aim.kind === 'show') follow(camera.current, { kind: 'focus' }, layout);
    follow(camera.current, aim, layout, before?.layout);
  }, [layout, isCurrent, aim]);

  return camera;
}

function follow(camera: Camera, aim: Aim, layout: Layout, before?: Layout): void {
  const { bounds, rects, scene } = layout;
  if (aim.kind === 'fit') return camera.fit(bounds);
  if (aim.kind === 'show') {
    const parts = aim.keys.flatMap(key => rects.get(key) ?? []);
    return parts.length ? camera.show(parts) : undefined;
  }
  if (aim.kind === 'hold') {
    const [from, to] = [before?.rects.get(aim.key), rects.get(aim.key)];
    if (from && to) return camera.hold(from, to);
  }
  // With no fault to look at, the end of the graph is where backward starts.
  const fault = faultRects(layout);
  camera.focus(bounds, fault.length ? fault : [rects.get(scene.boxes.at(-1)!.key)!]);
}
