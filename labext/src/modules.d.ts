/** Imports that build.mjs turns into strings. */

declare module '*.css' {
  const text: string;
  export default text;
}

declare module 'layout-worker-source' {
  const text: string;
  export default text;
}
