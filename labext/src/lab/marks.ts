/** The numbered places and a fix's edits, drawn on their lines in a CodeMirror editor. */
import { EditorSelection, StateEffect, StateField, type Text } from '@codemirror/state';
import { Decoration, EditorView, layer, RectangleMarker, type LayerMarker } from '@codemirror/view';
import type { CodeEditor } from '@jupyterlab/codeeditor';
import type { CodeMirrorEditor } from '@jupyterlab/codemirror';
import { PLACE_STYLES } from '../viewer/model/places';
import type { Place, Site } from '../viewer/report';
import { lengthOf } from './text';

/** A site, with how many lines its source had then. */
export type Anchor = Site & { length?: number };

export interface Mark {
  /** A line that a fix edited has none. */
  number?: Place['number'];
  role?: Place['role'];
  title?: string;
  site: Anchor;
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
  provide: field => EditorView.decorations.from(field, tints),
});

const styleOf = ({ role }: Mark) => (role ? String(PLACE_STYLES[role]) : 'edited');

/** Of several places on one line, the write gives it its colour, unless a fix edited it. */
function tints(placed: Placed[]) {
  const weight = (mark: Mark) => ['write', undefined].indexOf(mark.role);
  const byWeight = placed.toSorted((a, b) => weight(a) - weight(b));
  const lines = [...new Map(byWeight.map(mark => [mark.from, mark]))];
  const tint = (mark: Mark) =>
    Decoration.line({
      class: 'gw-editor-line',
      attributes: { 'data-place': styleOf(mark) },
    });
  return Decoration.set(
    lines.map(([from, mark]) => tint(mark).range(from)),
    true,
  );
}

/** The numbers of one line, beside its end. */
class Badges implements LayerMarker {
  constructor(
    private readonly marks: Placed[],
    private readonly box: RectangleMarker,
  ) {}

  eq(other: Badges): boolean {
    const { marks, box } = other;
    return (
      box.eq(this.box) &&
      marks.length === this.marks.length &&
      marks.every((mark, index) => mark === this.marks[index])
    );
  }

  draw(): HTMLElement {
    const row = this.box.draw();
    for (const mark of this.marks) {
      const badge = row.appendChild(document.createElement('span'));
      badge.className = 'gw-number';
      badge.dataset.place = styleOf(mark);
      badge.textContent = String(mark.number);
      badge.title = mark.title ?? '';
      badge.onclick = mark.onClick ?? null;
    }
    return row;
  }
}

/**
 * The editor reads its text back from the editable element, and takes for text whatever the browser
 * has moved about in there. A layer lies outside that element.
 */
const badgeLayer = layer({
  above: true,
  update: ({ state, startState, viewportChanged }) =>
    viewportChanged || state.field(placedMarks) !== startState.field(placedMarks, false),
  markers(view) {
    const placed = view.state.field(placedMarks);
    return [...new Set(placed.map(mark => mark.from))].flatMap(from => {
      const end = view.state.doc.lineAt(from).to;
      if (!view.visibleRanges.some(range => range.from <= end && end <= range.to)) return [];
      // Two reports may mark one line alike.
      const marks = [1, 2, 3].flatMap(
        number => placed.findLast(mark => mark.from === from && mark.number === number) ?? [],
      );
      const boxes = RectangleMarker.forRange(view, 'gw-badges', EditorSelection.cursor(end, -1));
      return boxes.map(box => new Badges(marks, box));
    });
  },
});

const viewOf = (editor: CodeEditor.IEditor) => (editor as CodeMirrorEditor).editor;

/** A site's line number now: its own if the text still fits, or else the nearest line like it. */
function locate(doc: Text, site: Anchor): number | undefined {
  // One that lies further off than the text has grown or shrunk is its twin, and not itself.
  const reach = site.length ? Math.abs(lengthOf(doc.toString()) - site.length) : Infinity;
  const lines = [...doc.iterLines()].flatMap((text, index) =>
    text === site.code && Math.abs(index + 1 - site.line) <= reach ? index + 1 : [],
  );
  return lines.sort((a, b) => Math.abs(a - site.line) - Math.abs(b - site.line)).at(0);
}

export function addMarks(editor: CodeEditor.IEditor, owner: unknown, marks: Mark[]): void {
  const view = viewOf(editor);
  if (!view.state.field(placedMarks, false)) editor.injectExtension([placedMarks, badgeLayer]);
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

/** Puts the cursor at the start of a site's code, in sight. */
export function scrollToSite(editor: CodeEditor.IEditor, site: Anchor): void {
  const view = viewOf(editor);
  const { doc } = view.state;
  const found = site.code ? locate(doc, site) : undefined;
  const line = doc.line(found ?? Math.min(site.line, doc.lines));
  const anchor = line.from + Math.max(0, line.text.search(/\S/));
  view.dispatch({
    selection: { anchor },
    effects: EditorView.scrollIntoView(anchor, { y: 'center' }),
  });
}

export function goToSite(editor: CodeEditor.IEditor, site: Anchor): void {
  editor.focus();
  scrollToSite(editor, site);
}
