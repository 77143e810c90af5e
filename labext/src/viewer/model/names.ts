/** Shorter forms of dotted names, for where the rest is on show nearby or in a tooltip. */
import type { Group } from '../report';

const LONG_MODULE = 16;

/** `.attn.weight`, inside a frame that is titled with a long module name. */
export function insideGroup(text: string, groups: Group[], frame: number | undefined): string {
  for (let id = frame; id !== undefined; id = groups[id].parent) {
    const { kind, label } = groups[id];
    if (kind !== 'module' || !text.startsWith(`${label}.`)) continue;
    if (label.length <= LONG_MODULE) break;
    // A bare `.2` says too little, so a numbered child keeps the name of its list.
    const isNumbered = /\d/.test(text[label.length + 1]);
    const kept = isNumbered ? label.slice(Math.max(0, label.lastIndexOf('.'))) : '';
    return text.replaceAll(`${label}.`, `${kept}.`);
  }
  return text;
}

export function groupTitle(groups: Group[], id: number): string {
  return insideGroup(groups[id].label, groups, groups[id].parent);
}

/** `net.0.weight, .bias`: a name drops the module that it shares with the one before. */
export function nameList(names: string[]): string {
  const module = (name = '') => name.slice(0, Math.max(0, name.lastIndexOf('.')));
  const short = (name: string, index: number) =>
    module(name) === module(names[index - 1]) ? name.slice(module(name).length) : name;
  return names.map(short).join(', ');
}

/** As many of a name's last parts as fit in `length` characters. */
export function nameEnd(name: string, length: number): string {
  const dot = name.indexOf('.', name.length - length);
  const isExpression = /[ ([]/.test(name);
  return name.length <= length || dot < 0 || isExpression ? name : `…${name.slice(dot + 1)}`;
}
