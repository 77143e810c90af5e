/** Prints the TypeScript for the JSON Schema on standard input. scripts/generate_format.py runs it. */
import process from 'node:process';
import { text } from 'node:stream/consumers';
import { compile } from 'json-schema-to-typescript';

// A reference with a description beside it would become a copy of its type, such as `Site1`.
const keepReference = (_, value) =>
  value?.$ref ? { description: value.description, allOf: [{ $ref: value.$ref }] } : value;

process.stdout.write(
  await compile(JSON.parse(await text(process.stdin), keepReference), 'Report', {
    additionalProperties: false,
    bannerComment: `// ${process.argv[2]}`,
    style: { singleQuote: true, printWidth: 100 },
  }),
);
