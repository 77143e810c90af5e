import { labels } from '../labels';
import type { Selection } from './selection';
import type { Tables } from './tables';

export interface Match {
  kind: Selection['kind'] | 'group';
  id: number;
  title: string;
  context: string;
}

/** Everything that can be searched for, modules and tensors before the many nodes. */
export function searchable(tables: Tables): Match[] {
  const { groups, tensors, nodes, operations, sites, sources } = tables.report;
  const location = (id: number | undefined) => {
    const site = tables.site(id);
    return site ? labels.location(sources[site.source].label, site.line) : '';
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
    ...groups.map((group, id) => entry('group', id, group.label, group.detail)),
    ...tensors.map(({ name, within, aliases = [] }, id) =>
      entry('tensor', id, name, within, ...aliases.map(alias => alias.name)),
    ),
    ...operations.map(({ label, op, site }, id) =>
      entry('operation', id, label, op, location(site)),
    ),
    ...nodes.flatMap(({ name, op, label, leaf, group }, id) => {
      const module = group === undefined ? undefined : groups[group].label;
      return leaf ? [] : entry('node', id, name, op, label, module, ...tables.leavesOf(id));
    }),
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
  const rank = ({ title }: Match) => {
    const lower = title.toLowerCase();
    return lower === wanted ? 0 : lower.includes(wanted) ? 1 : 2;
  };
  return entries
    .filter(({ title, context }) => {
      const text = `${title} ${context}`.toLowerCase();
      return words.every(word => text.includes(word));
    })
    .sort((a, b) => rank(a) - rank(b));
}
