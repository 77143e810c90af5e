import { useState } from 'preact/hooks';
import type { ApplyOutcome } from '../host';
import { labels } from '../labels';
import type { Fix } from '../report';
import { useViewer } from './context';
import { Diffs } from './Diff';
import { Sentence } from './parts';

export function Fixes({ fixes }: { fixes: Fix[] }) {
  return (
    <>
      {fixes.map((fix, rank) => (
        <details class="gw-fix" open={rank === 0}>
          <summary>
            <strong>{rank === 0 ? labels.fix : labels.otherFix}:</strong>{' '}
            <Sentence text={fix.title} />
          </summary>
          <Diffs fix={fix} />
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
