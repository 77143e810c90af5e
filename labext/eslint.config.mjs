import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import ts from 'typescript-eslint';

const MARKUP_SINKS = '/^(innerHTML|outerHTML|insertAdjacentHTML|dangerouslySetInnerHTML)$/';

export default defineConfig(
  { ignores: ['lib/', 'generated/'] },
  js.configs.recommended,
  {
    files: ['src/**/*.{ts,tsx}'],
    extends: [ts.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      // The viewer draws untrusted notebooks, so a report's text must never become markup.
      'no-restricted-syntax': [
        'error',
        {
          selector: `:matches(Identifier, JSXIdentifier)[name=${MARKUP_SINKS}]`,
          message: 'Build DOM from data, never from markup.',
        },
      ],
    },
  },
  {
    files: ['src/viewer/**/*.{ts,tsx}'],
    rules: {
      'no-restricted-imports': [
        'error',
        { patterns: ['@jupyterlab/*', '@lumino/*', '@codemirror/*', '**/lab/*'] },
      ],
    },
  },
);
