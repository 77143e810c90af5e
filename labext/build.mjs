/** Builds the viewer for its three hosts: JupyterLab, the widget and the standalone page. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFile, rm, writeFile } from 'node:fs/promises';
import process from 'node:process';
import * as esbuild from 'esbuild';
import './catalogue.mjs';
import { reportValidator } from './validator-plugin.mjs';

const STATIC = '../python/gradwatch/static';
const ENGINE = `${STATIC}/layout-worker.js`;
const watching = process.argv.includes('--watch');

/** Lets JupyterLab import the built worker as text, which is how the other hosts get it too. */
const engineAsText = {
  name: 'engine-as-text',
  setup(build) {
    build.onResolve({ filter: /^layout-worker-source$/ }, ({ path }) => ({
      path,
      namespace: 'engine',
    }));
    build.onLoad({ filter: /.*/, namespace: 'engine' }, async () => ({
      contents: await readFile(ENGINE, 'utf8'),
      loader: 'text',
      watchFiles: [ENGINE],
    }));
  },
};

const bundles = [
  // UTF-8 keeps the packed WebAssembly at one byte a character.
  { entryPoints: ['src/viewer/layout/worker.ts'], outfile: ENGINE, charset: 'utf8' },
  { entryPoints: ['src/standalone.ts'], outfile: `${STATIC}/standalone.js` },
  // Each widget carries its own copy of this, and gets its report straight from Python.
  {
    entryPoints: ['src/widget.ts'],
    outfile: `${STATIC}/widget.js`,
    format: 'esm',
    alias: { 'report-validator': './src/trusting-validator.ts' },
    plugins: [],
  },
  {
    entryPoints: ['src/lab/index.ts', 'src/lab/mime.ts'],
    outdir: 'lib',
    format: 'esm',
    splitting: true,
    minify: false,
    external: ['@jupyterlab/*', '@lumino/*', '@codemirror/*'],
  },
];

/** The licence of each npm package that went into a bundle. */
async function licencesOf(files) {
  const folders = files.flatMap(file => file.match(/.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? []);
  const texts = [...new Set(folders)].sort().map(async folder => {
    const { name, version } = JSON.parse(await readFile(`${folder}/package.json`, 'utf8'));
    return `==== ${name} ${version} ====\n\n${await readFile(`${folder}/LICENSE`, 'utf8')}`;
  });
  return (await Promise.all(texts)).join('\n\n');
}

process.chdir(import.meta.dirname);
await Promise.all(['lib', STATIC].map(path => rm(path, { recursive: true, force: true })));

const inputs = [];
for (const bundle of bundles) {
  const context = await esbuild.context({
    bundle: true,
    minify: !watching,
    target: 'es2022',
    loader: { '.css': 'text' },
    logLevel: 'warning',
    metafile: true,
    plugins: [engineAsText, reportValidator],
    ...bundle,
  });
  inputs.push(...Object.keys((await context.rebuild()).metafile.inputs));
  await (watching ? context.watch() : context.dispose());
}

await writeFile(`${STATIC}/licenses.txt`, await licencesOf(inputs));

// Naming the core package file keeps the builder off the network.
const builder = spawn(
  process.execPath,
  [
    'node_modules/@jupyter/builder/lib/build-labextension.js',
    '--core-package-file',
    'node_modules/@jupyterlab/core-meta/core.package.json',
    ...(watching ? ['--watch', '--development'] : []),
    '.',
  ],
  { stdio: 'inherit' },
);
const [status] = await once(builder, 'exit');
process.exit(status ?? 1);
