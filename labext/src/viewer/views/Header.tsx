import { useLabels, useViewer } from './context';
import { Icon, IconButton, Sentence } from './parts';

export function Header({ onPresent }: { onPresent?: () => void }) {
  const labels = useLabels();
  const state = useViewer();
  const { status, caution } = state.report;
  const finding = state.finding.value;
  const { headline, summary } = finding ?? state.report;
  const isCaution = caution || finding?.kind === 'unreached';
  const isClear = status === 'clean' && !isCaution;
  const icon = status === 'incomplete' ? 'unknown' : isClear ? 'check' : 'alarm';
  return (
    <header class="gw-header" data-caution={isCaution || undefined}>
      <span class="gw-status">
        <Icon name={icon} />
      </span>
      <div class="gw-heading">
        <div class="gw-headline" role="heading" aria-level={3}>
          <Sentence text={headline} />
        </div>
        <div class="gw-summary">
          {finding && <strong>{finding.kind_label}</strong>}
          {finding && summary && ' · '}
          <Sentence text={summary} />
        </div>
      </div>
      <div class="gw-controls">
        {state.alarms.length > 1 && <FindingPager />}
        {state.canConceal && <RevealButton />}
        {state.presenting.value ? (
          <button class="gw-button" onClick={() => (state.presenting.value = false)}>
            {labels.leavePresent}
          </button>
        ) : (
          onPresent && (
            <button class="gw-button" onClick={onPresent}>
              {labels.present}
            </button>
          )
        )}
      </div>
    </header>
  );
}

function FindingPager() {
  const labels = useLabels();
  const state = useViewer();
  const position = state.alarms.indexOf(state.findingIndex.value ?? -1);
  return (
    <>
      <IconButton
        icon="previous"
        label={labels.previousFinding}
        onClick={() => state.turnFinding(-1)}
      />
      <span class="gw-position" aria-live="polite">
        {position >= 0 &&
          labels.findingPosition({ number: position + 1, total: state.alarms.length })}
      </span>
      <IconButton icon="next" label={labels.nextFinding} onClick={() => state.turnFinding(1)} />
    </>
  );
}

function RevealButton() {
  const labels = useLabels();
  const state = useViewer();
  const concealed = state.concealed.value;
  const { reveal, conceal } = state.quiz ? labels.quiz : labels;
  return (
    <button class="gw-button" onClick={() => state.conceal(!concealed)}>
      {concealed ? reveal : conceal}
    </button>
  );
}
