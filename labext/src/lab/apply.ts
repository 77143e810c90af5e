import type { Cell } from '@jupyterlab/cells';
import type { ApplyOutcome } from '../viewer/host';
import { commonEnds } from '../viewer/model/diff';
import type { Fix, Source } from '../viewer/report';

/** Makes a fix's edits in the cell that ran as `source`, if it still reads the same. */
export function applyFix(cell: Cell | undefined, source: Source, fix: Fix): ApplyOutcome {
  if (!cell) return 'missing';
  if (cell.readOnly) return 'read-only';
  const text = cell.model.sharedModel.getSource();
  if (text !== source.text) return 'changed';

  const lines = text.split('\n');
  for (const edit of fix.edits.toSorted((a, b) => b.line - a.line)) {
    const { length } = edit.old.split('\n');
    const removed = lines.splice(edit.line - 1, length, ...(edit.new ? [edit.new] : []));
    if (removed.join('\n') !== edit.old) return 'changed';
  }
  rewrite(cell, lines.join('\n'));
  return 'applied';
}

/** Changes a cell's text in one step of its undo history, touching as little as it can. */
export function rewrite(cell: Cell, wanted: string): void {
  const shared = cell.model.sharedModel;
  // By code point, so that the edit never splits a surrogate pair.
  const [before, after] = [[...shared.getSource()], [...wanted]];
  const [start, end] = commonEnds(before, after);
  const offset = (index: number) => before.slice(0, index).join('').length;
  // Without these, the undo manager merges the edit with any typing in the same half second.
  const { undoManager } = shared as { undoManager?: { stopCapturing(): void } | null };
  undoManager?.stopCapturing();
  shared.updateSource(
    offset(start),
    offset(before.length - end),
    after.slice(start, after.length - end).join(''),
  );
  undoManager?.stopCapturing();
}
