import type { Fix } from '../report';

export interface DiffLine {
  change: 'kept' | 'removed' | 'added';
  text: string;
}

/** How many items two lists share at their start, and then at their end. */
export function commonEnds<Item>(a: ArrayLike<Item>, b: ArrayLike<Item>): [number, number] {
  const limit = Math.min(a.length, b.length);
  let start = 0;
  while (start < limit && a[start] === b[start]) start++;
  let end = 0;
  while (start + end < limit && a[a.length - 1 - end] === b[b.length - 1 - end]) end++;
  return [start, end];
}

/** An edit as a diff, without the indentation that all its lines share. */
export function diffOf(edit: Fix['edits'][number]): DiffLine[] {
  const [before, after] = [edit.old, edit.new].map(text => (text ? text.split('\n') : []));
  const indent = Math.min(
    ...[...before, ...after].filter(line => line.trim()).map(line => line.search(/\S/)),
  );
  const [start, end] = commonEnds(before, after);
  const as = (change: DiffLine['change'], lines: string[]) =>
    lines.map(line => ({ change, text: line.slice(indent) }));
  return [
    ...as('kept', before.slice(0, start)),
    ...as('removed', before.slice(start, before.length - end)),
    ...as('added', after.slice(start, after.length - end)),
    ...as('kept', before.slice(before.length - end)),
  ];
}
