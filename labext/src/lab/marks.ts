/** The numbered places, drawn on their lines in a CodeMirror editor. */
import { StateEffect, StateField, type Text } from '@codemirror/state';
import { Decoration, EditorView, WidgetType } from '@codemirror/view';
import type { CodeEditor } from '@jupyterlab/codeeditor';
import type { CodeMirrorEditor } from '@jupyterlab/codemirror';
import type { Place, Site } from '../viewer/report';

export interface Mark {
  number: Place['number'];
  title: string;
  site: Site;
  onClick?: () => void;
}

/** A mark, with who asked for it and where its line starts now. */
interface Placed extends Mark {
  owner: unknown;
  from: number;
}

const update = StateEffect.define<(placed: Placed[]) => Placed[]>();

const placedMarks = StateField.define<Placed[]>({
  create: () => [],
  update(placed, { changes, effects, newDoc, docChanged }) {
    let next = placed;
    if (docChanged) {
      next = placed
        .map(mark => ({ ...mark, from: newDoc.lineAt(changes.mapPos(mark.from, 1)).from }))
        .filter(mark => newDoc.lineAt(mark.from).text === mark.site.code);
    }
    for (const effect of effects) if (effect.is(update)) next = effect.value(next);
    return next;
  },
  provide: field => EditorView.decorations.from(field, decorate),
});

class NumberWidget extends WidgetType {
  constructor(private readonly mark: Mark) {
    super();
  }

  toDOM(): HTMLElement {
    const { number, title, onClick } = this.mark;
    const badge = document.createElement('span');
    badge.className = 'gw-number';
    badge.dataset.place = badge.textContent = String(number);
    badge.title = badge.ariaLabel = title;
    badge.role = 'img';
    badge.onclick = onClick ?? null;
    return badge;
  }
}

function decorate(placed: Placed[]) {
  // Two reports may mark one line alike.
  const marks = [...new Map(placed.map(mark => [`${mark.from} ${mark.number}`, mark])).values()];
  // Of several places on one line, the write gives it its colour.
  const byWeight = marks.toSorted((a, b) => Number(a.number === 2) - Number(b.number === 2));
  const tints = [...new Map(byWeight.map(mark => [mark.from, mark.number]))].map(([from, number]) =>
    Decoration.line({
      class: 'gw-editor-line',
      attributes: { 'data-place': String(number) },
    }).range(from),
  );
  const badges = marks.map(mark =>
    Decoration.widget({ widget: new NumberWidget(mark), side: mark.number }).range(
      mark.from + mark.site.code.length,
    ),
  );
  return Decoration.set([...tints, ...badges], true);
}

const viewOf = (editor: CodeEditor.IEditor) => (editor as CodeMirrorEditor).editor;

/** A site's line number now: its own if the text still fits, or else the nearest line like it. */
function locate(doc: Text, site: Site): number | undefined {
  const lines = [...doc.iterLines()].flatMap((text, index) =>
    text === site.code ? index + 1 : [],
  );
  return lines.sort((a, b) => Math.abs(a - site.line) - Math.abs(b - site.line)).at(0);
}

export function addMarks(editor: CodeEditor.IEditor, owner: unknown, marks: Mark[]): void {
  const view = viewOf(editor);
  if (!view.state.field(placedMarks, false)) editor.injectExtension(placedMarks);
  const { doc } = view.state;
  const added = marks.flatMap(mark => {
    const line = locate(doc, mark.site);
    return line === undefined ? [] : { ...mark, owner, from: doc.line(line).from };
  });
  view.dispatch({ effects: update.of(placed => [...placed, ...added]) });
}

/** Removes one owner's marks, or everyone's. */
export function removeMarks(editor: CodeEditor.IEditor, owner?: unknown): void {
  if (editor.isDisposed || !viewOf(editor).state.field(placedMarks, false)) return;
  const others = (placed: Placed[]) => (owner ? placed.filter(mark => mark.owner !== owner) : []);
  viewOf(editor).dispatch({ effects: update.of(others) });
}

/** Puts the cursor at the start of a site's code. */
export function goToSite(editor: CodeEditor.IEditor, site: Site): void {
  const view = viewOf(editor);
  const { doc } = view.state;
  const line = doc.line(locate(doc, site) ?? Math.min(site.line, doc.lines));
  const anchor = line.from + Math.max(0, line.text.search(/\S/));
  editor.focus();
  view.dispatch({
    selection: { anchor },
    effects: EditorView.scrollIntoView(anchor, { y: 'center' }),
  });
}
