import type { ComponentChildren } from 'preact';
import { useState } from 'preact/hooks';
import { useLabels } from './context';

const LISTED_AT_FIRST = 8;
const LISTED_PER_CLICK = 100;

interface Props {
  name: string;
  items: ComponentChildren[];
  /** The index of the item that the finding is about, which is listed wherever it comes. */
  blamed?: number;
  limit?: number;
}

/** One named row of the details. A long list starts short, and a button goes on with it. */
export function Row({ name, items, blamed, limit = LISTED_AT_FIRST }: Props) {
  const labels = useLabels();
  const [listed, setListed] = useState(limit);
  if (!items.some(Boolean)) return null;
  const item = (index: number) => (
    <div key={index} data-blamed={index === blamed || undefined}>
      {items[index]}
    </div>
  );
  const more = (count: number) =>
    count > 0 && (
      <button class="gw-link" onClick={() => setListed(listed + LISTED_PER_CLICK)}>
        {labels.showMore(count)}
      </button>
    );
  const isFurtherOn = blamed !== undefined && blamed >= listed;
  return (
    <>
      <dt>{name}</dt>
      <dd>
        {items.slice(0, listed).map((_, index) => item(index))}
        {more(items.length - listed - Number(isFurtherOn))}
        {isFurtherOn && item(blamed)}
      </dd>
    </>
  );
}
