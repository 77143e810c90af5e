/** Compiles the catalogue's `viewer` table to TypeScript, so that tsc checks every use of a label. */
import { mkdir, readdir, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { parse } from 'smol-toml';

const WORDING = join(import.meta.dirname, '../python/gradwatch/wording');
const GENERATED = join(import.meta.dirname, 'generated');
/** As Python reads it: `{name}`, or `{name:,}` for a number with its thousands marked. */
const PLACEHOLDER = /\{(\w+)(:,)?\}/g;

async function viewerTable(language) {
  const files = await readdir(join(WORDING, language));
  const texts = files.map(file => readFile(join(WORDING, language, file), 'utf8'));
  return parse((await Promise.all(texts)).join('\n')).viewer;
}

const camelCase = key => key.replace(/_(.)/g, (_, letter) => letter.toUpperCase());

function literal(template) {
  const escaped = template.replace(/[\\`$]/g, '\\$&');
  const filled = escaped.replace(PLACEHOLDER, (_, name, isGrouped) =>
    isGrouped ? `\${${name}.toLocaleString('en')}` : `\${${name}}`,
  );
  return `\`${filled}\``;
}

/** A table becomes an object, and a sentence with placeholders a function. */
function compile(entry) {
  const isPlural = typeof entry === 'object' && 'one' in entry;
  if (typeof entry === 'object' && !isPlural) {
    const fields = Object.entries(entry).map(([key, one]) => `${camelCase(key)}: ${compile(one)}`);
    return `{\n${fields.join(',\n')}\n}`;
  }
  const text = isPlural ? `{count}${entry.one}${entry.other}` : entry;
  const names = [...new Set([...text.matchAll(PLACEHOLDER)].map(match => match[1]))];
  const body = isPlural
    ? `count === 1 ? ${literal(entry.one)} : ${literal(entry.other)}`
    : literal(entry);
  const typed = names.map(name => `${name}: string | number`);
  if (names.length > 1) return `({ ${names} }: { ${typed} }) => ${body}`;
  return names.length ? `(${typed}) => ${body}` : body;
}

const folders = await readdir(WORDING, { withFileTypes: true });
const languages = folders.filter(one => one.isDirectory() && /^[a-z]+$/.test(one.name));
const tables = languages.map(
  async ({ name }) => `const ${name} = ${compile(await viewerTable(name))};`,
);
await mkdir(GENERATED, { recursive: true });
await writeFile(
  join(GENERATED, 'catalogue.ts'),
  [...(await Promise.all(tables)), `export default { ${languages.map(one => one.name)} };\n`].join(
    '\n',
  ),
);
