/** Imports that build.mjs makes. */

declare module '*.css' {
  const text: string;
  export default text;
}

declare module 'layout-worker-source' {
  const text: string;
  export default text;
}

declare module 'report-validator' {
  import type { ValidateFunction } from 'ajv';
  const validate: ValidateFunction;
  export default validate;
}
