import type { Diff, Edit, Fix } from '../report';
import { useLabels, useViewer } from './context';
import { Location } from './parts';

const SIGNS = { kept: ' ', removed: '−', added: '+', gap: '⋯' };
const ROLES = { kept: undefined, removed: 'deletion', added: 'insertion', gap: undefined } as const;

/** What a fix changes, under the name of each cell or file. */
export function Diffs({ fix }: { fix: Fix }) {
  return (
    <>
      {fix.diff?.map(diff => (
        <SourceDiff diff={diff} edits={fix.edits} />
      ))}
    </>
  );
}

function SourceDiff({ diff: { source, lines }, edits }: { diff: Diff; edits: Edit[] }) {
  const labels = useLabels();
  const { label } = useViewer().report.sources[source];
  const line = lines.find(one => one.line !== undefined)?.line ?? edits[0].line;
  const [code = ''] = edits.flatMap(edit =>
    edit.source === source ? (edit.old.split('\n')[line - edit.line] ?? []) : [],
  );
  return (
    <div class="gw-diff" role="group" aria-label={labels.location({ source: label, line })}>
      <div class="gw-diff-source">
        <Location site={{ source, line, code }} />
      </div>
      {lines.map(({ change, text, line }) => (
        <div data-change={change} role={ROLES[change]}>
          <span class="gw-gutter">{line}</span>
          <span class="gw-sign">{SIGNS[change]}</span>
          <span>{text}</span>
        </div>
      ))}
    </div>
  );
}
