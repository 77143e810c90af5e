import { useLabels, useViewer } from './context';
import { Sentence } from './parts';

/** What was not recorded or left out, and why the user's last request came to nothing. */
export function Notices() {
  const { report, complaint, alarms } = useViewer();
  // The header shows a finding, and the report may have ended worse than that one tells.
  const isUntold = alarms.length > 0 && report.findings[alarms[0]].headline !== report.headline;
  return (
    <>
      {[...(isUntold ? [report.headline] : []), ...report.notices].map(notice => (
        <p class="gw-notice">
          <Sentence text={notice} />
        </p>
      ))}
      {complaint.value && (
        <p class="gw-notice" role="alert">
          {complaint.value}
        </p>
      )}
    </>
  );
}

/** The findings that are only notes, folded away until one is asked for. */
export function QuietFindings() {
  const labels = useLabels();
  const state = useViewer();
  const { findings } = state.report;
  const quiet = findings.flatMap((finding, index) => (finding.quiet ? index : []));
  if (!quiet.length || state.presenting.value) return null;
  const current = state.findingIndex.value;
  return (
    <details class="gw-notes">
      <summary>{labels.notes(quiet.length)}</summary>
      {quiet.map(index => (
        <button
          aria-pressed={index === current}
          onClick={() => state.showFinding(index === current ? (state.alarms[0] ?? null) : index)}
        >
          <Sentence text={findings[index].headline} />
        </button>
      ))}
    </details>
  );
}
