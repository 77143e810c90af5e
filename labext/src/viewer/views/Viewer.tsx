import { Fragment } from 'preact';
import { useEffect, useRef } from 'preact/hooks';
import { useLabels, useViewer } from './context';
import { Diagnosis } from './Diagnosis';
import { useFocusKeeper } from './focus';
import { GraphPane } from './graph/GraphPane';
import { Header } from './Header';
import { History } from './History';
import { handleKey } from './keys';
import { Notices, QuietFindings } from './Notes';
import { Tabs } from './parts';
import { startPresenting, usePresentation } from './present';
import { QuizPanel } from './Quiz';
import { Replay } from './Replay';
import { Source } from './Source';
import { StepValues } from './Values';

/** A graph of up to this many nodes needs less height. */
const SMALL_GRAPH = 3;

export function Viewer() {
  const labels = useLabels();
  const state = useViewer();
  const { report, host } = state;
  const root = useRef<HTMLElement>(null);
  const finding = state.finding.value;
  const concealed = state.concealed.value;
  usePresentation(state, root);
  useFocusKeeper(root);
  useEffect(() => host.showFinding?.(report, finding), [finding]);

  const hasBody =
    concealed || report.nodes.length + report.findings.length + report.operations.length > 0;
  const isSmall = report.nodes.filter(node => !node.leaf).length <= SMALL_GRAPH;
  return (
    <section
      ref={root}
      class="gradwatch"
      aria-label={labels.viewer}
      lang={report.language ?? 'en'}
      tabIndex={-1}
      data-status={concealed ? 'concealed' : report.status}
      data-presenting={state.presenting.value || undefined}
      data-fill={host.fill || state.presenting.value || undefined}
      onKeyDown={event => handleKey(state, event.currentTarget, event)}
    >
      <Header onPresent={hasBody ? () => startPresenting(state, root.current!) : undefined} />
      {state.quiz && <QuizPanel quiz={state.quiz} />}
      <Notices />
      {/* A reveal brings another report, so nothing that was drawn before it may be kept. */}
      <Fragment key={concealed}>
        {hasBody && (
          <div class="gw-body" data-small={isSmall || undefined}>
            <Story />
            <GraphPane />
          </div>
        )}
        {report.steps.length > 0 && <Replay />}
        {hasBody && <History />}
      </Fragment>
      <QuietFindings />
    </section>
  );
}

function Story() {
  const labels = useLabels();
  const state = useViewer();
  const finding = state.finding.value;
  const tab = finding ? state.storyTab.value : 'source';
  const source = { source: labels.source };
  return (
    <div class="gw-story">
      <Tabs<string>
        label={labels.storyTabs}
        tabs={finding ? { diagnosis: labels.diagnosis, ...source } : source}
        current={tab}
        onChoose={key => (state.storyTab.value = key === 'source' ? key : 'diagnosis')}
      />
      {/* The diagnosis keeps its room when hidden, so that a replay doesn't move the controls. */}
      <div class="gw-story-panels">
        {finding && (
          <Diagnosis
            key={state.findingIndex.value}
            finding={finding}
            hidden={tab !== 'diagnosis'}
          />
        )}
        {tab === 'source' && (
          <div class="gw-source-panel" role="tabpanel" aria-label={labels.source}>
            <Source />
            <StepValues />
          </div>
        )}
      </div>
    </div>
  );
}
