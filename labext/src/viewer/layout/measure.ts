/** Sizes of the graph's text. Graphviz gets only these, and never sees the user's words. */
import type { Labels } from '../labels';
import type { Box } from '../model/scene';
import type { Size } from './geometry';

export const FONT_FAMILY = 'system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif';
export const FONTS = {
  title: { size: 13, weight: 400, maxWidth: 220 },
  strong: { size: 13, weight: 600, maxWidth: 260 },
  note: { size: 11.5, weight: 400, maxWidth: 220 },
};
export type Font = keyof typeof FONTS;

const MIN_WIDTH = 110;

let context: CanvasRenderingContext2D | undefined;
let contextFont: Font | undefined;

export function textWidth(text: string, font: Font): number {
  context ??= document.createElement('canvas').getContext('2d')!;
  if (font !== contextFont) {
    context.font = `${FONTS[font].weight} ${FONTS[font].size}px ${FONT_FAMILY}`;
    contextFont = font;
  }
  return Math.ceil(context.measureText(text).width);
}

/** Shortens text in the middle, since the end of a dotted name says the most. */
export function clip(text: string, font: Font): string {
  const characters = [...text];
  const { maxWidth } = FONTS[font];
  let clipped = text;
  let kept = characters.length;
  for (let width; (width = textWidth(clipped, font)) > maxWidth && kept > 2;) {
    kept = Math.min(kept - 1, Math.ceil((kept * maxWidth) / width));
    const head = Math.floor(kept * 0.4);
    clipped = `${characters.slice(0, head).join('')}…${characters.slice(head - kept).join('')}`;
  }
  return clipped;
}

const clippedWidth = (text: string, font: Font) =>
  Math.min(FONTS[font].maxWidth, textWidth(text, font));

export const titleFont = (box: Box): Font =>
  box.kind === 'node' && !box.role ? 'title' : 'strong';

export function boxSize(box: Box, labels: Labels): Size {
  const text = Math.max(
    clippedWidth(box.title, titleFont(box)),
    clippedWidth(box.forwardTitle ?? '', titleFont(box)),
    clippedWidth(box.subtitle, 'note'),
    // A replay puts the ticking counter in place of the tensor's caption.
    box.kind === 'tensor' ? textWidth(labels.savedAndNow({ saved: 0, now: 0 }), 'note') : 0,
  );
  const padding = { node: 26, writer: 30, tensor: 34, group: 48 }[box.kind];
  return { width: Math.max(MIN_WIDTH, text + padding), height: box.subtitle ? 42 : 28 };
}

export function frameTitleSize(title: string): Size {
  return { width: clippedWidth(title, 'note') + 24, height: 12 };
}
