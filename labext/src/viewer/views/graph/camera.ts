/** Pan and zoom. It moves the picture directly, so that dragging redraws nothing. */
import { select, type Selection } from 'd3-selection';
import { zoom, zoomIdentity, zoomTransform, type D3ZoomEvent } from 'd3-zoom';
import { bottom, centre, grow, right, union, type Point, type Rect } from '../../layout/geometry';

/** Scales relative to the viewer's own type size. */
const SMALLEST_READABLE = 0.8;
const LARGEST = 1.1;
const BASE_FONT_SIZE = 13;
const MARGIN = 16;

export class Camera {
  /** Whether the user has moved it since it was last aimed. */
  moved = false;
  private readonly svg: Selection<SVGSVGElement, unknown, null, undefined>;
  private readonly zoom = zoom<SVGSVGElement, unknown>().scaleExtent([0.002, 5]);

  constructor(
    private readonly element: SVGSVGElement,
    picture: SVGGElement,
  ) {
    this.svg = select(element);
    this.zoom
      .extent(() => [
        [0, 0],
        [element.clientWidth, element.clientHeight],
      ])
      .clickDistance(4)
      // A plain wheel is left to scroll the notebook.
      .filter((event: MouseEvent) =>
        event.type === 'wheel' ? event.ctrlKey || event.metaKey : !event.button,
      )
      .wheelDelta(
        event => -Math.max(-30, Math.min(30, event.deltaY * (event.deltaMode ? 10 : 1))) / 100,
      )
      .on('zoom', ({ transform, sourceEvent }: D3ZoomEvent<SVGSVGElement, unknown>) => {
        if (sourceEvent) {
          this.moved = true;
          picture.classList.remove('gw-gliding');
        }
        picture.style.transform = `translate(${transform.x}px, ${transform.y}px) scale(${transform.k})`;
      });
    this.zoom(this.svg);
    this.svg.on('dblclick.zoom', null);
  }

  get hasRoom(): boolean {
    return this.element.clientWidth > 0 && this.element.clientHeight > 0;
  }

  fit(bounds: Rect): void {
    this.look(centre(bounds), Math.min(this.scaleToFit(bounds), LARGEST * this.unit));
  }

  /** Shows all of the graph if it stays readable, and otherwise as many of `parts` as fit. */
  focus(bounds: Rect, parts: Rect[]): void {
    const { unit } = this;
    if (this.scaleToFit(bounds) >= SMALLEST_READABLE * unit) return this.fit(bounds);
    const target = this.leading(parts, SMALLEST_READABLE * unit, 2);
    const tight = this.scaleToFit(grow(target, MARGIN));
    const wide = Math.max(this.element.clientWidth / bounds.width, 0.9 * unit);
    const scale = Math.max(SMALLEST_READABLE * unit, Math.min(unit, tight, wide));
    const view = this.viewSize(scale);
    const within = (middle: number, start: number, end: number, size: number) =>
      end - start <= size
        ? (start + end) / 2
        : Math.max(start + size / 2, Math.min(end - size / 2, middle));
    const { x, y } = centre(target);
    // A very narrow pane cuts off the tensor, rather than the stale node or the size of the type.
    const first = grow(parts[0], MARGIN / 2);
    const keepFirst = (middle: number) =>
      Math.max(right(first) - view.width / 2, Math.min(first.x + view.width / 2, middle));
    this.look(
      {
        x: keepFirst(within(x, bounds.x, right(bounds), view.width)),
        y: within(y, bounds.y, bottom(bounds), view.height),
      },
      scale,
    );
  }

  /** Moves no further than it takes to bring `parts` into sight at a readable size. */
  show(parts: Rect[]): void {
    const { k, x, y } = zoomTransform(this.element);
    if (k < 0.5 * this.unit) return this.look(centre(parts[0]), 0.9 * this.unit);
    const target = grow(this.leading(parts, k, 1), MARGIN / 2);
    const view = this.viewSize(k);
    const shift = (start: number, end: number, seen: number, size: number) =>
      start < seen
        ? seen - start
        : end > seen + size
          ? Math.max(seen + size - end, seen - start)
          : 0;
    this.zoom.translateBy(
      this.svg,
      shift(target.x, right(target), -x / k, view.width),
      shift(target.y, bottom(target), -y / k, view.height),
    );
  }

  /** Keeps a point of the old layout where it is on screen, now that it has new coordinates. */
  hold(before: Point, after: Point): void {
    this.zoom.translateBy(this.svg, before.x - after.x, before.y - after.y);
    this.moved = true;
  }

  zoomBy(factor: number): void {
    this.zoom.scaleBy(this.svg, factor);
    this.moved = true;
  }

  panBy(x: number, y: number): void {
    const { k } = zoomTransform(this.element);
    this.zoom.translateBy(this.svg, x / k, y / k);
    this.moved = true;
  }

  /** Presenting enlarges the type, and the graph with it. */
  private get unit(): number {
    return parseFloat(getComputedStyle(this.element).fontSize) / BASE_FONT_SIZE;
  }

  /** The room of the first `atLeast` parts, and of as many more as fit at `scale`. */
  private leading(parts: Rect[], scale: number, atLeast: number): Rect {
    let room = union(parts.slice(0, atLeast));
    for (const part of parts.slice(atLeast)) {
      const larger = union([room, part]);
      if (this.scaleToFit(grow(larger, MARGIN)) >= scale) room = larger;
    }
    return room;
  }

  private scaleToFit({ width, height }: Rect): number {
    return Math.min(this.element.clientWidth / width, this.element.clientHeight / height);
  }

  private viewSize(scale: number) {
    return { width: this.element.clientWidth / scale, height: this.element.clientHeight / scale };
  }

  private look({ x, y }: Point, scale: number): void {
    const { clientWidth, clientHeight } = this.element;
    const view = zoomIdentity.translate(clientWidth / 2, clientHeight / 2).scale(scale);
    this.zoom.transform(this.svg, view.translate(-x, -y));
    this.moved = false;
  }
}
