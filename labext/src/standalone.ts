/** The viewer in one HTML file. gradwatch/render/page.py writes the elements that it reads. */
import { mount } from './viewer/mount';

const textOf = (id: string) => document.getElementById(id)?.textContent ?? '';

void mount(document.getElementById('viewer')!, textOf('report'), {
  fill: true,
  loadEngine: () => Promise.resolve(JSON.parse(textOf('engine')) as string),
});
