import { useState } from 'preact/hooks';
import { plainText } from '../model/prose';
import { unique } from '../model/tables';
import type { Labels } from '../labels';
import { useLabels, useViewer } from './context';
import { rove } from './keys';
import { Icon, Location, Sentence } from './parts';

const TENSORS_NAMED = 3;

type Verdict = keyof Labels['verdicts'];

/** Every in-place operation, with why it did or did not do harm. */
export function Operations() {
  const labels = useLabels();
  const state = useViewer();
  const { report, tables } = state;
  const [query, setQuery] = useState('');
  const [verdict, setVerdict] = useState<Verdict>('all');
  const judged = !state.concealed.value;
  if (!report.operations.length) return <p class="gw-empty">{labels.noOperations}</p>;

  const rows = report.operations
    .map((operation, id) => ({
      ...operation,
      id,
      site: tables.site(operation.site),
      tensors:
        operation.tensors ??
        unique(tables.writesBy[id].map(write => report.tensors[write.tensor].name)),
    }))
    .sort((a, b) => (judged ? Number(a.harmless) - Number(b.harmless) : 0))
    .filter(row => !judged || verdict === 'all' || row.harmless === (verdict === 'harmless'))
    .filter(row =>
      [row.label, row.op, row.site?.code, ...row.tensors, judged ? plainText(row.verdict) : '']
        .join(' ')
        .toLowerCase()
        .includes(query.trim().toLowerCase()),
    );
  const { columns } = labels;
  const isSelected = ({ id }: { id: number }) => state.highlight.value.operations.has(id);
  return (
    <div class="gw-operations">
      <div class="gw-controls">
        <input
          type="search"
          placeholder={labels.filterOperations}
          aria-label={labels.filterOperations}
          value={query}
          onInput={event => setQuery(event.currentTarget.value)}
        />
        {judged &&
          (Object.keys(labels.verdicts) as Verdict[]).map(key => (
            <button
              class="gw-button"
              aria-pressed={key === verdict}
              onClick={() => setVerdict(key)}
            >
              {labels.verdicts[key]}
            </button>
          ))}
      </div>
      <div class="gw-table" onKeyDown={rove}>
        <table>
          <thead>
            <tr>
              <th>{columns.operation}</th>
              <th>{columns.where}</th>
              <th>{columns.tensors}</th>
              {judged && <th>{columns.verdict}</th>}
            </tr>
          </thead>
          <tbody>
            {rows.map((row, index) => (
              <tr
                key={row.id}
                data-selected={isSelected(row) || undefined}
                onClick={() => state.select({ kind: 'operation', id: row.id })}
              >
                <td>
                  <button data-rove tabIndex={index ? -1 : 0} title={row.op}>
                    <code>{row.label}</code>
                  </button>{' '}
                  {row.count > 1 && <span class="gw-muted">{labels.runs(row)}</span>}
                </td>
                <td>
                  {row.site && <code>{row.site.code.trim()}</code>}{' '}
                  {row.site && <Location site={row.site} tabIndex={isSelected(row) ? 0 : -1} />}
                </td>
                <td>
                  {row.tensors.slice(0, TENSORS_NAMED).join(', ')}{' '}
                  {row.tensors.length > TENSORS_NAMED &&
                    labels.more(row.tensors.length - TENSORS_NAMED)}
                </td>
                {judged && (
                  <td>
                    <strong class="gw-verdict" data-harmful={!row.harmless || undefined}>
                      <Icon name={row.harmless ? 'check' : 'close'} />
                      {labels.verdicts[row.harmless ? 'harmless' : 'harmful']}
                    </strong>
                    {labels.labelled('')}
                    <Sentence text={row.verdict} />
                  </td>
                )}
              </tr>
            ))}
          </tbody>
        </table>
        {!rows.length && <p class="gw-empty">{labels.noMatches}</p>}
      </div>
    </div>
  );
}
