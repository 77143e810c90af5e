/** Shorter forms of dotted names, for where the rest is on show nearby or in a tooltip. */
import type { Labels } from '../labels';
import type { Group } from '../report';

export const groupTitle = (group: Group) => group.title ?? group.label;

/** An unfolded group does not show its detail, unless that says that it is not whole. */
export const frameTitle = (group: Group, labels: Labels) =>
  group.left_out ? `${groupTitle(group)} · ${labels.leftOut(group.left_out)}` : groupTitle(group);

/** As many of a name's last parts as fit in `length` characters. */
export function nameEnd(name: string, length: number): string {
  const dot = name.indexOf('.', name.length - length);
  const isExpression = /[ ([]/.test(name);
  return name.length <= length || dot < 0 || isExpression ? name : `…${name.slice(dot + 1)}`;
}
