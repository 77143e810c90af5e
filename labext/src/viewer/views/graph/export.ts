/** Saves the graph as it is folded now, with the theme's colours written into the file. */
import type { Rect } from '../../layout/geometry';

const PAINT = [
  'fill',
  'stroke',
  'stroke-width',
  'stroke-dasharray',
  'stroke-linecap',
  'paint-order',
  'opacity',
];
/** Browsers refuse larger canvases. */
const MAX_PNG_SIDE = 16_000;
const MAX_PNG_PIXELS = 64e6;

export type Format = 'SVG' | 'PNG';

export async function exportPicture(
  picture: SVGGElement,
  bounds: Rect,
  format: Format,
): Promise<void> {
  const svg = toSvg(picture, bounds);
  const file =
    format === 'SVG' ? new Blob([svg], { type: 'image/svg+xml' }) : await toPng(svg, bounds);
  const link = document.createElement('a');
  link.href = URL.createObjectURL(file);
  link.download = `gradwatch.${format.toLowerCase()}`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function toSvg(picture: SVGGElement, { x, y, width, height }: Rect): string {
  const copy = picture.cloneNode(true) as SVGGElement;
  const copies = copy.querySelectorAll('*');
  picture.querySelectorAll('*').forEach((original, index) => {
    const style = getComputedStyle(original);
    for (const name of PAINT) copies[index].setAttribute(name, style.getPropertyValue(name));
  });
  copy.removeAttribute('style');
  copy.querySelectorAll('.gw-ring').forEach(ring => ring.remove());

  const paper = getComputedStyle(picture.closest('.gradwatch')!).backgroundColor;
  const svg = svgElement('svg', { width, height, viewBox: `${x} ${y} ${width} ${height}` });
  svg.append(svgElement('rect', { x, y, width, height, fill: paper }), copy);
  return new XMLSerializer().serializeToString(svg);
}

function svgElement(tag: string, attributes: Record<string, string | number>): SVGElement {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  return element;
}

async function toPng(svg: string, { width, height }: Rect): Promise<Blob> {
  const image = new Image();
  image.src = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(svg)}`;
  await image.decode();
  const scale = Math.min(
    2,
    MAX_PNG_SIDE / Math.max(width, height),
    Math.sqrt(MAX_PNG_PIXELS / (width * height)),
  );
  const canvas = new OffscreenCanvas(Math.ceil(width * scale), Math.ceil(height * scale));
  canvas.getContext('2d')!.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: 'image/png' });
}
