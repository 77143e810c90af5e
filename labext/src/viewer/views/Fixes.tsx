import { useState } from 'preact/hooks';
import type { ApplyOutcome } from '../host';
import { labels } from '../labels';
import { diffOf } from '../model/diff';
import type { Fix } from '../report';
import { useViewer } from './context';
import { Sentence } from './parts';

const SIGNS = { kept: ' ', removed: '−', added: '+' };
const ROLES = { kept: undefined, removed: 'deletion', added: 'insertion' } as const;

export function Fixes({ fixes }: { fixes: Fix[] }) {
  return (
    <>
      {fixes.map((fix, rank) => (
        <details class="gw-fix" open={rank === 0}>
          <summary>
            <strong>{rank === 0 ? labels.fix : labels.otherFix}:</strong>{' '}
            <Sentence text={fix.title} />
          </summary>
          {fix.edits.map(edit => (
            <Diff edit={edit} />
          ))}
          {fix.sketch && (
            <div class="gw-sketch">
              {fix.sketch.split('\n').map(line => (
                <div>{line || ' '}</div>
              ))}
            </div>
          )}
          <FixFooter fix={fix} />
        </details>
      ))}
    </>
  );
}

function Diff({ edit }: { edit: Fix['edits'][number] }) {
  const { label } = useViewer().report.sources[edit.source];
  return (
    <div class="gw-diff" role="group" aria-label={labels.location(label, edit.line)}>
      {diffOf(edit).map(({ change, text }, index) => (
        <div data-change={change} role={ROLES[change]}>
          <span class="gw-gutter" title={labels.location(label, edit.line)}>
            {index === 0 && edit.line}
          </span>
          <span class="gw-sign">{SIGNS[change]}</span>
          <span>{text}</span>
        </div>
      ))}
    </div>
  );
}

function FixFooter({ fix }: { fix: Fix }) {
  const { host, report } = useViewer();
  const [outcome, setOutcome] = useState<ApplyOutcome>();
  const editsCell = fix.edits.length > 0 && report.sources[fix.edits[0].source].kind === 'cell';
  const { applyFix } = host;
  return (
    <>
      <div class="gw-fix-footer">
        <span>
          <Sentence text={fix.effect} />
        </span>
        {applyFix && editsCell && (
          <button class="gw-button gw-primary" onClick={() => setOutcome(applyFix(report, fix))}>
            {labels.apply}
          </button>
        )}
      </div>
      <div class="gw-outcome" role="status" data-outcome={outcome}>
        {outcome && labels.applyOutcome[outcome]}
      </div>
    </>
  );
}
