import type { Finding, Place } from '../report';

/** The style sheets know a role by the number that it has in a story with all three. */
export const PLACE_STYLES = { saved: 1, write: 2, backward: 3 } as const;

/** The places to mark in source code, where the later writes share the number of the first. */
export function markedPlaces(finding: Finding | null): Place[] {
  return (finding?.places ?? []).flatMap(place => {
    const later = place.quotes?.filter(({ role }) => role === 'again' || role === 'unlisted') ?? [];
    return [place, ...later.map(({ site }) => ({ ...place, site }))];
  });
}
