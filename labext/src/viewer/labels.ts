/** The viewer's own words, from the catalogue in python/gradwatch/wording/. */
import catalogue from '../../generated/catalogue';
import type { Report } from './report';

type Language = keyof typeof catalogue;
export type Labels = ReturnType<typeof labelsIn>;

/** `tag` is such as `zh` or `zh-CN`. A language with no catalogue gets English. */
function labelsIn(tag: string) {
  const language = tag.split(/[-_]/)[0];
  const words = Object.hasOwn(catalogue, language) ? catalogue[language as Language] : catalogue.en;
  return {
    ...words,
    runs: ({ count, inner }: { count: number; inner?: boolean }) =>
      count < 2 ? '' : inner ? words.writesInside(count) : words.times(count),
    versionChange: (before: number, after: number) =>
      before === after ? words.sameVersion(before) : words.newVersion({ before, after }),
  };
}

/** Python wrote a report's sentences, so the labels around them take their language. */
export const labelsOf = (report: Report) => labelsIn(report.language ?? 'en');

/** For where there is no report. JupyterLab puts its language on the page. */
export const pageLabels = () => labelsIn(document.documentElement.lang);
