import type { Finding, Place } from '../report';

/** The places to mark in source code, where the later writes share the number of the first. */
export function markedPlaces(finding: Finding | null): Place[] {
  return (finding?.places ?? []).flatMap(place => {
    const later = place.quotes?.filter(({ role }) => role === 'again' || role === 'unlisted') ?? [];
    return [place, ...later.map(({ site }) => ({ ...place, site }))];
  });
}
