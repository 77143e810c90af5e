import type { Fix } from '../report';
import { ApplyButton, Outcome } from './Apply';
import { useLabels, useViewer } from './context';
import { Diffs } from './Diff';
import { Sentence } from './parts';

export function Fixes({ fixes }: { fixes: Fix[] }) {
  const labels = useLabels();
  return (
    <>
      {fixes.map((fix, rank) => (
        <details class="gw-fix" open={rank === 0}>
          <summary>
            <strong>{labels.labelled(rank === 0 ? labels.fix : labels.otherFix)}</strong>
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
  const repair = fix.edits.length ? host.repairOf?.(report, fix) : undefined;
  return (
    <>
      <div class="gw-fix-footer">
        <span>
          <Sentence text={fix.effect} />
        </span>
        {repair && <ApplyButton fix={fix} repair={repair} />}
      </div>
      {repair && <Outcome repair={repair} />}
    </>
  );
}
