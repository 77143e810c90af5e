/** With `--values`: tiny tensors as they were saved, and as they were found. */
import type { Saved } from '../report';
import { useLabels, useViewer } from './context';

const TENSORS_PER_STEP = 2;

export function Values(props: Pick<Saved, 'values' | 'found_values'> & { foundCaption?: string }) {
  const labels = useLabels();
  const { values, found_values: found, foundCaption = labels.foundValues } = props;
  if (values === undefined) return null;
  return (
    <div class="gw-values">
      <figure data-place={1}>
        <figcaption>{labels.savedValues}</figcaption>
        <Entries printed={values} other={found ?? values} />
      </figure>
      {found !== undefined && (
        <figure data-place={2}>
          <figcaption>{foundCaption}</figcaption>
          <Entries printed={found} other={values} />
        </figure>
      )}
    </div>
  );
}

/** The innermost lists of `[[1, 2], [3, 4]]`. A single number is one row of one. */
const rowsOf = (printed: string) =>
  (printed.match(/[^[\]]*(?=\])/g)?.filter(Boolean) ?? [printed]).map(row => row.split(', '));

/** A vector on one line and a matrix as a grid, with the entries that `other` lacks marked. */
function Entries({ printed, other }: { printed: string; other: string }) {
  const [rows, others] = [rowsOf(printed), rowsOf(other)];
  const entry = (row: number, column: number) =>
    rows[row][column] === others[row]?.[column] ? (
      rows[row][column]
    ) : (
      <mark>{rows[row][column]}</mark>
    );
  if (rows.length < 2) {
    const [opening, closing] = [/^\[*/, /\]*$/].map(brackets => brackets.exec(printed)![0]);
    return (
      <div>
        {opening}
        {rows[0]?.map((_, column) => [column > 0 && ', ', entry(0, column)])}
        {closing}
      </div>
    );
  }
  const rowsPerMatrix = rowsOf(printed.slice(0, printed.indexOf(']]') + 1)).length;
  return (
    <table>
      {rows.map((entries, row) => (
        <tr data-starts-matrix={(row > 0 && row % rowsPerMatrix === 0) || undefined}>
          {entries.map((_, column) => (
            <td>{entry(row, column)}</td>
          ))}
        </tr>
      ))}
    </table>
  );
}

/** `x * x` saves one tensor in two slots, and two nodes may save the same. */
export const sameSaveKey = ({ tensor, version, shape, values }: Saved) =>
  JSON.stringify([tensor, version, shape, values]);

const changedAt = (saved: Saved, step: number) => saved.changes?.some(one => one.step === step);

/** A stale tensor's values at a step. The first release kept only the last ones. */
function valuesAt(saved: Saved, step: number): string | undefined {
  if (saved.stale_at === undefined || step < saved.stale_at) return undefined;
  if (!saved.changes || saved.read_at?.includes(step)) return saved.found_values;
  return saved.changes.findLast(one => one.step <= step)?.values;
}

/** What the current step saves, spoils or reads. */
export function StepValues() {
  const labels = useLabels();
  const { report, tables, moment } = useViewer();
  const { step, current } = moment.value;
  if (step === null) return null;
  const saves = tables.savesOf
    .flat()
    .filter(
      ({ node, saved }) => current.has(node) || saved.stale_at === step || changedAt(saved, step),
    )
    .map(({ saved }) => saved)
    .filter(saved => saved.values !== undefined)
    .sort((a, b) => Number('stale_at' in b) - Number('stale_at' in a));
  const distinct = [...Map.groupBy(saves, sameSaveKey).values()].map(([first]) => first);
  if (!distinct.length) return null;
  return (
    <div class="gw-step-values">
      {distinct.slice(0, TENSORS_PER_STEP).map(saved => (
        <div>
          <code>{report.tensors[saved.tensor].name}</code>
          <Values
            values={saved.values}
            foundCaption={saved.read_at?.includes(step) ? undefined : labels.changedValues}
            found_values={valuesAt(saved, step)}
          />
        </div>
      ))}
    </div>
  );
}
