import type { Finding, Place, Site } from '../report';
import { lineKey } from './tables';

/** The lines that wrote after the first did. */
export function laterWrites({ writes }: Finding): Site[] {
  const lines = new Map(
    writes.flatMap(({ site }) => (site ? [[lineKey(site), site] as const] : [])),
  );
  if (writes[0]?.site) lines.delete(lineKey(writes[0].site));
  return [...lines.values()];
}

/** The places to mark in source code, where the later writes share the number of the first. */
export function markedPlaces(finding: Finding | null): Place[] {
  return (finding?.places ?? []).flatMap(place =>
    finding && place.role === 'write'
      ? [place, ...laterWrites(finding).map(site => ({ ...place, site }))]
      : place,
  );
}
