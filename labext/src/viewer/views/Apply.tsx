/** The Apply button, and what follows it: what was edited, and what to run again. */
import { useLayoutEffect, useRef } from 'preact/hooks';
import type { Repair } from '../host';
import type { Fix, Rerun } from '../report';
import { useLabels, useViewer } from './context';
import { Location, Sentence } from './parts';

/** The second half of a double click may land on a button that the first half brought up. */
const onSingleClick = (act: () => Promise<void>) => (event: MouseEvent) => {
  if (event.detail < 2) void act();
};

export function ApplyButton({ fix, repair }: { fix: Fix; repair: Repair }) {
  const labels = useLabels();
  const { sources } = useViewer().report;
  const kinds = [...new Set(fix.edits.map(edit => edit.source))].map(id => sources[id].kind);
  const applied = repair.applied.value;
  // It is never truly disabled, since it would lose the focus, and Ctrl+Z with it.
  return (
    <button
      class={applied ? 'gw-button' : 'gw-button gw-primary'}
      aria-disabled={applied}
      onClick={onSingleClick(() => repair.apply())}
    >
      {applied ? labels.applied : labels.apply[kinds.length > 1 ? 'several' : kinds[0]]}
    </button>
  );
}

export function Outcome({ repair }: { repair: Repair }) {
  const box = useRef<HTMLDivElement>(null);
  const [applied, complaint] = [repair.applied.value, repair.complaint.value];
  useLayoutEffect(() => {
    const isInUse = box.current?.closest('.gw-fix')?.matches(':focus-within');
    if (isInUse && (applied || complaint)) box.current?.scrollIntoView({ block: 'nearest' });
  }, [applied, complaint]);
  return (
    <div role="status" ref={box}>
      {applied && <Applied repair={repair} />}
      {complaint && <div class="gw-refusal">{complaint}</div>}
    </div>
  );
}

function Applied({ repair }: { repair: Repair }) {
  const labels = useLabels();
  const { edited, rerun, runAgain } = repair;
  const next = rerun ? labels.rerunSteps : runAgain ? labels.rerunUnknown : labels.rerunProgram;
  return (
    <div class="gw-applied">
      <div class="gw-edited">
        <strong>{labels.edited}</strong>
        {edited.map(site => (
          <Location site={site} />
        ))}
      </div>
      <div>{next}</div>
      {rerun && (
        <ol>
          {rerun.map(step => (
            <Step step={step} />
          ))}
        </ol>
      )}
      <div class="gw-applied-actions">
        {runAgain && (
          <button class="gw-button gw-primary" onClick={onSingleClick(runAgain)}>
            {rerun ? labels.runAgain : labels.restartAndRun}
          </button>
        )}
        <button
          class="gw-button"
          onClick={event => {
            // This button is about to go, and the focus must stay in the report.
            event.currentTarget.closest('details')?.querySelector('summary')?.focus();
            onSingleClick(() => repair.undo())(event);
          }}
        >
          {labels.undo}
        </button>
      </div>
    </div>
  );
}

function Step({ step }: { step: Rerun }) {
  const labels = useLabels();
  const { label } = useViewer().report.sources[step.source];
  return (
    <li>
      {step.module ? labels.reloadStep(label) : labels.runStep(label)}
      <Sentence text={step.text} />
    </li>
  );
}
