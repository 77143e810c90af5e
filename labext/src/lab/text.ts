/** Changing the text of a cell or file. */
import type { CodeEditor } from '@jupyterlab/codeeditor';
import type { Edit, Site, Source } from '../viewer/report';

export type SharedText = CodeEditor.IModel['sharedModel'];

/** What is used of Yjs's undo manager, which cells and files have but their interface hides. */
interface UndoManager {
  stopCapturing(): void;
  on(event: 'stack-item-popped', listener: () => void): void;
  off(event: 'stack-item-popped', listener: () => void): void;
}

export const undoManagerOf = (shared: SharedText) =>
  (shared as { undoManager?: UndoManager | null }).undoManager;

/** IPython's history, which has the cells from before gradwatch was loaded, drops final newlines. */
export const readsAs = (text: string, ran: string | undefined) =>
  ran !== undefined && withNewlines(text).trimEnd() === withNewlines(ran).trimEnd();

export const withNewlines = (text: string) => text.replaceAll('\r\n', '\n');

/** Up to its last line that is not blank. */
export const lengthOf = (text: string) => text.trimEnd().split('\n').length;

/** Reports of earlier releases do not tell it for a file. */
export const lengthAsRun = ({ text, length }: Source) =>
  text === undefined ? length : lengthOf(text);

export function hasTwice(text: string, lines: string): boolean {
  const [whole, part] = [`\n${withNewlines(text)}\n`, `\n${lines}\n`];
  return whole.indexOf(part) !== whole.lastIndexOf(part);
}

/** Lines have come or gone, and the text has an edit's lines more than once. */
export function mayHitTwin(text: string, source: Source, edits: Edit[]): boolean {
  const hasMoved = lengthOf(text) !== (lengthAsRun(source) ?? lengthOf(text));
  return hasMoved && edits.some(({ old }) => hasTwice(text, old));
}

const linesOf = (text: string) => (text ? text.split('\n') : []);

/** The text with the edits made, unless one of them does not fit it. */
export function patched(text: string, edits: Edit[]): string | undefined {
  const lines = text.split('\n');
  const standsAt = (line: number, part: string[]) =>
    part.every((text, index) => lines[line - 1 + index] === text);
  for (const edit of edits.toSorted((a, b) => b.line - a.line)) {
    const [old, added] = [edit.old.split('\n'), linesOf(edit.new)];
    // An edit that only adds lines still finds its old ones after it was made.
    const isMade = added.length > old.length && standsAt(edit.line, added);
    if (isMade || !standsAt(edit.line, old)) return undefined;
    lines.splice(edit.line - 1, old.length, ...added);
  }
  return lines.join('\n');
}

/** For each edit, the lines that it changes as they are numbered afterwards, or where it deletes. */
export function editedLines(edits: Edit[]): Site[][] {
  const growth = (edit: Edit) => linesOf(edit.new).length - edit.old.split('\n').length;
  return edits.map(edit => {
    const { source } = edit;
    const above = edits.filter(other => other.source === source && other.line < edit.line);
    const first = above.reduce((line, other) => line + growth(other), edit.line);
    const [old, added] = [edit.old.split('\n'), linesOf(edit.new)];
    const [start, end] = commonEnds(old, added);
    const changed = added.slice(start, added.length - end);
    return (changed.length ? changed : ['']).map((code, index) => ({
      source,
      line: first + start + index,
      code,
    }));
  });
}

/** Changes a text in one step of its undo history, touching as little as it can. */
export function rewrite(shared: SharedText, wanted: string): void {
  // By code point, so that the edit never splits a surrogate pair.
  const [before, after] = [[...shared.getSource()], [...wanted]];
  const [start, end] = commonEnds(before, after);
  const offset = (index: number) => before.slice(0, index).join('').length;
  // Without these, the undo manager merges the edit with any typing in the same half second.
  undoManagerOf(shared)?.stopCapturing();
  shared.updateSource(
    offset(start),
    offset(before.length - end),
    after.slice(start, after.length - end).join(''),
  );
  undoManagerOf(shared)?.stopCapturing();
}

/** How many items two lists share at their start, and then at their end. */
function commonEnds(a: string[], b: string[]): [number, number] {
  const limit = Math.min(a.length, b.length);
  let start = 0;
  while (start < limit && a[start] === b[start]) start++;
  let end = 0;
  while (start + end < limit && a[a.length - 1 - end] === b[b.length - 1 - end]) end++;
  return [start, end];
}
