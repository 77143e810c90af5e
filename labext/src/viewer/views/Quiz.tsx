import type { CellOutput, Quiz } from '../report';
import { useLabels, useViewer } from './context';
import { Icon, Sentence } from './parts';

const PREDICTIONS = ['fine', 'error', 'silent'] as const;

/** The prediction and, once it is revealed, how it fared and what the cell printed. */
export function QuizPanel({ quiz }: { quiz: Quiz }) {
  const labels = useLabels().quiz;
  const state = useViewer();
  const prediction = state.prediction.value;
  const isOpen = state.concealed.value;
  return (
    <div class="gw-quiz" role="group" aria-label={labels.name}>
      <div class="gw-controls" role="group" aria-label={labels.prediction}>
        {PREDICTIONS.map(one => {
          const isAnswer = !isOpen && one === quiz.answer;
          return (
            <button
              class="gw-button"
              aria-pressed={one === prediction}
              aria-disabled={!isOpen}
              title={isAnswer ? labels.isAnswer : undefined}
              data-answer={isAnswer || undefined}
              onClick={() => isOpen && state.predict(one === prediction ? null : one)}
            >
              {isAnswer && <Icon name="check" />}
              {labels.predictions[one]}
            </button>
          );
        })}
      </div>
      {isOpen && prediction && prediction !== 'fine' && <LineChoice quiz={quiz} />}
      {!isOpen && quiz.outputs.length > 0 && (
        <div class="gw-outputs" role="group" aria-label={labels.output} title={labels.output}>
          {quiz.outputs.map(output => (
            <Output {...output} />
          ))}
        </div>
      )}
      <div class="gw-feedback" role="status">
        {!isOpen && <Feedback quiz={quiz} />}
      </div>
    </div>
  );
}

function LineChoice({ quiz: { lines } }: { quiz: Quiz }) {
  const labels = useLabels();
  const { blamedLine, report } = useViewer();
  const isOneSource = lines.every(({ site }) => site.source === lines[0].site.source);
  return (
    <select
      aria-label={labels.quiz.whichLine}
      value={blamedLine.value ?? ''}
      onChange={({ currentTarget: { value } }) => (blamedLine.value = value ? Number(value) : null)}
    >
      <option value="">{labels.quiz.whichLine}</option>
      {lines.map(({ site: { source, line, code } }, index) => (
        <option value={index}>
          {labels.labelled(
            isOneSource
              ? labels.line(line)
              : labels.location({ source: report.sources[source].label, line }),
          )}
          {code.trim()}
        </option>
      ))}
    </select>
  );
}

function Feedback({ quiz }: { quiz: Quiz }) {
  const labels = useLabels();
  const state = useViewer();
  const prediction = state.prediction.value;
  const blamed = state.blamedLine.value === null ? undefined : quiz.lines[state.blamedLine.value];
  const mark = (isRight: boolean) => (
    <strong data-right={isRight}>{isRight ? labels.quiz.right : labels.quiz.wrong}</strong>
  );
  return (
    <>
      <p data-unasked={!prediction || undefined}>
        {prediction && mark(prediction === quiz.answer)}
        {labels.sentenceGap}
        <Sentence text={quiz.feedback[prediction ?? quiz.answer]} />
      </p>
      {blamed && (
        <p>
          {labels.labelled(labels.line(blamed.site.line))}
          {mark(blamed.guilty)}
          {labels.sentenceGap}
          <Sentence text={blamed.why} />
        </p>
      )}
    </>
  );
}

function Output({ text, traceback, png }: CellOutput) {
  if (png) return <img src={`data:image/png;base64,${png}`} alt={text} />;
  if (traceback === undefined) return <samp>{text.trimEnd()}</samp>;
  return (
    <details>
      <summary>
        <samp>{text}</samp>
      </summary>
      <samp>{traceback}</samp>
    </details>
  );
}
