import base from './base.css';
import graph from './graph.css';
import history from './history.css';
import projector from './projector.css';
import quiz from './quiz.css';
import story from './story.css';

const sheet = new CSSStyleSheet();
sheet.replaceSync([base, story, graph, history, quiz, projector].join('\n'));

/** Adds the viewer's styles to the document or shadow root around `container`, once. */
export function installStyles(container: HTMLElement): void {
  const root = container.getRootNode();
  const scope = root instanceof ShadowRoot ? root : document;
  if (!scope.adoptedStyleSheets.includes(sheet)) scope.adoptedStyleSheets.push(sheet);
}
