import type { Selection } from './selection';
import type { Tables } from './tables';

export interface Match {
  kind: Selection['kind'] | 'group';
  id: number;
  title: string;
  context: string;
  /** A module is what a dotted name most likely means, ahead of a range that ends at it. */
  isModule?: boolean;
}

/** Everything that can be searched for, modules and tensors before the many nodes. */
export function searchable(tables: Tables): Match[] {
  const { groups, tensors, nodes, operations, sites, sources } = tables.report;
  const location = (id: number | undefined) => {
    const site = tables.site(id);
    return site
      ? tables.labels.location({ source: sources[site.source].label, line: site.line })
      : '';
  };
  const entry = (
    kind: Match['kind'],
    id: number,
    title: string,
    ...context: (string | undefined)[]
  ) => ({
    kind,
    id,
    title,
    context: context.filter(Boolean).join(' · '),
  });
  return [
    ...groups.map((group, id) => ({
      ...entry('group', id, group.label, group.detail),
      isModule: group.kind === 'module',
    })),
    ...nodes.flatMap(({ name, module, group }, id) =>
      module && !tables.groupPath(group).some(around => groups[around].label === module)
        ? { ...entry('node', id, module, name), isModule: true }
        : [],
    ),
    ...tensors.map(({ name, within, aliases = [] }, id) =>
      entry('tensor', id, name, within, ...aliases.map(alias => alias.name)),
    ),
    ...operations.map(({ label, op, site }, id) =>
      entry('operation', id, label, op, location(site)),
    ),
    ...nodes.flatMap(({ name, op, label, leaf, module }, id) =>
      leaf ? [] : entry('node', id, name, op, label, module, ...tables.leavesOf(id)),
    ),
    ...[...tables.activeLines.values()].map(id =>
      entry('site', id, sites[id].code.trim(), location(id)),
    ),
  ];
}

/** The entries that hold every word of the query, those whose title matches first. */
export function search(entries: Match[], query: string): Match[] {
  const wanted = query.trim().toLowerCase();
  if (!wanted) return [];
  const words = wanted.split(/\s+/);
  const rank = ({ title, isModule }: Match) => {
    const lower = title.toLowerCase();
    // `cell #3` is one call of the module `cell`.
    const isItsName = isModule && `.${lower.replace(/ #\d+$/, '')}`.endsWith(`.${wanted}`);
    return lower === wanted ? 0 : isItsName ? 1 : !lower.includes(wanted) ? 4 : isModule ? 2 : 3;
  };
  return entries
    .filter(({ title, context }) => {
      const text = `${title} ${context}`.toLowerCase();
      return words.every(word => text.includes(word));
    })
    .map(match => ({ match, rank: rank(match) }))
    .sort((a, b) => a.rank - b.rank)
    .map(({ match }) => match);
}
