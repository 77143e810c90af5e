import type { ReadonlySignal } from '@preact/signals';
import type { Finding, Fix, Report, Rerun, Site } from './report';

/** A fix, joined to the cells and files that it edits. */
export interface Repair {
  /** It follows their text, so an undo in an editor clears it. */
  applied: ReadonlySignal<boolean>;
  /** Why the last action was refused, if it was. */
  complaint: ReadonlySignal<string>;
  /** Where each edit stands once it is applied. */
  edited: Site[];
  /** What makes the edits take effect. If that is not known, only a restart is sure to. */
  rerun: Rerun[] | undefined;
  apply(): Promise<void>;
  undo(): Promise<void>;
  /** Missing where the report is not in a notebook. */
  runAgain?: () => Promise<void>;
}

/** What the page around the viewer provides. The viewer offers no control for a missing ability. */
export interface Host {
  /** The layout worker's source. It is large, so each host has its own way to send it once. */
  loadEngine(): Promise<string>;
  /** Take the container's whole height, as a document does. */
  fill?: boolean;
  /** Show the site in an editor. False if its source can't be reached. */
  jump?: (report: Report, site: Site) => Promise<boolean>;
  /** The same object for a fix at every call. */
  repairOf?: (report: Report, fix: Fix) => Repair;
  /** Called when another finding comes on show, or none. */
  showFinding?: (report: Report, finding: Finding | null) => void;
}
