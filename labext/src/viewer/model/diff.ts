/** How many items two lists share at their start, and then at their end. */
export function commonEnds<Item>(a: ArrayLike<Item>, b: ArrayLike<Item>): [number, number] {
  const limit = Math.min(a.length, b.length);
  let start = 0;
  while (start < limit && a[start] === b[start]) start++;
  let end = 0;
  while (start + end < limit && a[a.length - 1 - end] === b[b.length - 1 - end]) end++;
  return [start, end];
}
