/** Compiles the report's schema to a function at build time, since some pages forbid `eval`. */
import { readFile } from 'node:fs/promises';
import { _, Ajv2020 } from 'ajv/dist/2020.js';
import standaloneCode from 'ajv/dist/standalone/index.js';

const SCHEMA = '../python/gradwatch/format/report.schema.json';

const indexInto = {
  keyword: 'indexInto',
  type: 'number',
  code: rule => rule.fail(_`${rule.data} >= rootData[${rule.schema}]?.length`),
};

const withoutComments = (key, value) =>
  key === 'description' && typeof value === 'string' ? undefined : value;

export const reportValidator = {
  name: 'report-validator',
  setup(build) {
    build.onResolve({ filter: /^report-validator$/ }, ({ path }) => ({ path, namespace: 'ajv' }));
    build.onLoad({ filter: /.*/, namespace: 'ajv' }, async () => {
      const ajv = new Ajv2020({
        keywords: [indexInto],
        code: { source: true, esm: true },
        inlineRefs: false,
        strictNumbers: false,
        messages: false,
      });
      const validate = ajv.compile(JSON.parse(await readFile(SCHEMA, 'utf8'), withoutComments));
      return { contents: standaloneCode(ajv, validate), resolveDir: '.', watchFiles: [SCHEMA] };
    });
  },
};
