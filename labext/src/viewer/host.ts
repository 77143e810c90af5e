import type { Finding, Fix, Report, Site } from './report';

export type ApplyOutcome = 'applied' | 'changed' | 'missing' | 'read-only';

/** What the page around the viewer provides. The viewer offers no control for a missing ability. */
export interface Host {
  /** The layout worker's source. It is large, so each host has its own way to send it once. */
  loadEngine(): Promise<string>;
  /** Take the container's whole height, as a document does. */
  fill?: boolean;
  /** Show the site in an editor. False if its source can't be reached. */
  jump?: (report: Report, site: Site) => Promise<boolean>;
  applyFix?: (report: Report, fix: Fix) => ApplyOutcome;
  /** Called when another finding comes on show, or none. */
  showFinding?: (report: Report, finding: Finding | null) => void;
}
