import type { Prose } from '../report';

const CODE_SPAN = /(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)/gs;

/** Splits a sentence at its code spans. */
export function splitProse(prose: Prose): { text: string; code: boolean }[] {
  const parts = [];
  let done = 0;
  for (const match of prose.matchAll(CODE_SPAN)) {
    parts.push({ text: prose.slice(done, match.index), code: false });
    parts.push({ text: match[2].replace(/^ (.*\S.*) $/s, '$1'), code: true });
    done = match.index + match[0].length;
  }
  return [...parts, { text: prose.slice(done), code: false }];
}

export function plainText(prose: Prose): string {
  return splitProse(prose)
    .map(part => part.text)
    .join('');
}
