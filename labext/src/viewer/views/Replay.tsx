import { useEffect } from 'preact/hooks';
import { useLabels, useViewer } from './context';
import { IconButton, Sentence } from './parts';

const STEP_MILLISECONDS = 1100;

export function Replay() {
  const labels = useLabels();
  const state = useViewer();
  const { steps, replay_notice: notice } = state.report;
  const index = state.step.value;
  const playing = state.playing.value;

  useEffect(() => {
    if (!playing || index === null) return;
    if (index === steps.length - 1) {
      state.playing.value = false;
      return;
    }
    const timer = setTimeout(() => state.goToStep(index + 1), STEP_MILLISECONDS);
    return () => clearTimeout(timer);
  }, [playing, index]);

  const step = index === null ? undefined : steps[index];
  const position =
    index === null
      ? labels.replayHint(steps.length)
      : labels.stepPosition({ number: index + 1, total: steps.length });
  return (
    <div class="gw-replay" role="group" aria-label={labels.replay}>
      <div class="gw-controls">
        <IconButton
          icon="previous"
          label={labels.previousStep}
          onClick={() => state.turnStep(-1)}
        />
        <IconButton icon="next" label={labels.nextStep} onClick={() => state.turnStep(1)} />
        <button class="gw-button gw-play" onClick={() => state.togglePlay()}>
          {playing ? labels.pause : labels.play}
        </button>
        <input
          type="range"
          aria-label={labels.stepSlider}
          aria-valuetext={position}
          min={0}
          max={steps.length - 1}
          value={index ?? steps.length - 1}
          onInput={event => state.goToStep(event.currentTarget.valueAsNumber)}
        />
      </div>
      <div class="gw-step" aria-live="polite">
        <span class="gw-muted">{position}</span>{' '}
        {!step && notice && (
          <span class="gw-muted">
            (<Sentence text={notice} />)
          </span>
        )}
        {step && <Sentence text={step.text} />}
      </div>
      {step && (
        <button class="gw-button" onClick={() => state.leaveReplay()}>
          {labels.leaveReplay}
        </button>
      )}
    </div>
  );
}
