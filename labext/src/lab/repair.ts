/** Applies a fix to all its cells and files or to none, and undoes it likewise. */
import { signal } from '@preact/signals';
import type { Repair } from '../viewer/host';
import type { Fix, Report, Rerun, Site } from '../viewer/report';
import { addMarks, removeMarks, scrollToSite } from './marks';
import { restartAndRun, runSteps, StalePlan } from './rerun';
import type { Sources } from './sources';
import { openTarget, Refusal, type Target } from './targets';
import { editedLines, mayHitTwin, patched, readsAs, undoManagerOf } from './text';

type Side = 'before' | 'after';

/** One cell or file, and its text without and with the fix. */
interface Change extends Record<Side, string> {
  source: number;
  target: Target;
}

export class LabRepair implements Repair {
  readonly applied = signal(false);
  readonly complaint = signal('');
  readonly edited: Site[];
  private changes: Change[] = [];
  /** Where the last whole Apply or undo left them. */
  private side: Side = 'before';
  private isBusy = false;
  private readonly isPlanStale = signal(false);
  /** Aborted to stop following the editors. */
  private following = new AbortController();

  constructor(
    private readonly report: Report,
    private readonly fix: Fix,
    private readonly sources: Sources,
    private readonly onApplied: () => void,
  ) {
    this.edited = editedLines(fix.edits).map(lines => lines[0]);
  }

  /** A report may have no plan, or one for a kernel or a cell that has since gone. */
  get rerun(): Rerun[] | undefined {
    const { fix, report, sources } = this;
    if (this.isPlanStale.value) return undefined;
    const isOwn = fix.edits.every(edit => sources.isOwnCell(report.sources[edit.source]));
    const own = [{ source: fix.edits[0].source, text: sources.labels.rerunOwnCell }];
    const steps = fix.rerun ?? (isOwn ? own : undefined);
    const isGone = (step: Rerun) => !step.module && !sources.findCell(report.sources[step.source]);
    return sources.notebook && steps?.some(isGone) ? undefined : steps;
  }

  get runAgain(): Repair['runAgain'] {
    const { rerun, report, sources } = this;
    if (!sources.notebook) return undefined;
    return () =>
      this.attempt(sources.labels.notRun, () =>
        rerun ? runSteps(rerun, report, sources) : restartAndRun(report, sources),
      );
  }

  async apply(): Promise<void> {
    if (!this.applied.value)
      await this.attempt(this.sources.labels.notApplied, () => this.moveTo('after'));
  }

  async undo(): Promise<void> {
    if (this.applied.value)
      await this.attempt(this.sources.labels.notUndone, () => this.moveTo('before'));
  }

  dispose(): void {
    this.following.abort();
  }

  private async attempt(failure: (why: string) => string, act: () => Promise<void>) {
    if (this.isBusy) return;
    this.isBusy = true;
    this.complaint.value = '';
    try {
      await act();
    } catch (error) {
      if (error instanceof StalePlan) this.isPlanStale.value = true;
      this.complaint.value = failure(error instanceof Error ? error.message : String(error));
    } finally {
      this.isBusy = false;
    }
  }

  private async moveTo(side: Side): Promise<void> {
    const changes: Change[] = [];
    for (const source of new Set(this.fix.edits.map(edit => edit.source)))
      changes.push(await this.changeOf(source, side));
    const back = side === 'after' ? 'before' : 'after';
    const done: Change[] = [];
    try {
      for (const change of changes) {
        // Checked at the last moment, since the user can type while a file loads or is saved.
        this.requireUnchanged(change);
        await change.target.write(change[side]);
        done.push(change);
      }
    } catch (error) {
      for (const change of done) await change.target.write(change[back]);
      throw error;
    }
    this.changes = changes;
    this.side = side;
    this.applied.value = side === 'after';
    this.follow();
    if (side === 'after') this.onApplied();
  }

  private async changeOf(source: number, side: Side): Promise<Change> {
    const { label, text: ran } = this.report.sources[source];
    const target = await openTarget(this.sources, this.report.sources[source]);
    const known = this.changes.find(change => change.source === source);
    const isKnown = known && (side === 'before' || target.read() === known.after);
    // A report has all of a cell's text, but of a file only the lines to edit.
    const text = ran === undefined || readsAs(target.read(), ran) ? target.read() : ran;
    const before = isKnown ? known.before : text;
    const edits = this.fix.edits.filter(edit => edit.source === source);
    const isUnsure = !isKnown && mayHitTwin(before, this.report.sources[source], edits);
    const after = isUnsure ? undefined : patched(before, edits);
    if (after === undefined) throw new Refusal(this.sources.labels.refusals.changed(label));
    const change = { source, target, before, after };
    this.requireUnchanged(change);
    return change;
  }

  private requireUnchanged({ source, target, before, after }: Change): void {
    if (![before, after].includes(target.read()))
      throw new Refusal(this.sources.labels.refusals.changed(this.report.sources[source].label));
  }

  private follow(): void {
    this.following.abort();
    const { signal } = (this.following = new AbortController());
    for (const change of this.changes) {
      const { shared } = change.target;
      if (!shared) continue;
      const onChange = () => this.readState();
      const onUndoOrRedo = () => this.bringAlong(change);
      const history = undoManagerOf(shared);
      shared.changed.connect(onChange);
      history?.on('stack-item-popped', onUndoOrRedo);
      signal.addEventListener('abort', () => {
        shared.changed.disconnect(onChange);
        history?.off('stack-item-popped', onUndoOrRedo);
      });
      if (this.applied.value) void this.show(change, signal);
    }
  }

  /** Further typing leaves a fix applied, until some text is back to what it was. */
  private readState(): void {
    if (this.isBusy) return;
    const at = (side: Side) => (change: Change) => change.target.read() === change[side];
    if (this.changes.some(at('before'))) this.applied.value = false;
    else if (this.changes.every(at('after'))) this.applied.value = true;
    this.complaint.value = '';
  }

  /** An undo or redo of the fix in one editor is one of the whole fix. */
  private bringAlong(change: Change): void {
    const text = change.target.read();
    const side = text === change.before ? 'before' : text === change.after ? 'after' : undefined;
    if (side && side !== this.side) {
      const { notApplied, notUndone } = this.sources.labels;
      const failure = side === 'after' ? notApplied : notUndone;
      void this.attempt(failure, () => this.moveTo(side));
    }
  }

  private async show({ source, target }: Change, signal: AbortSignal): Promise<void> {
    const editor = await target.editor?.();
    if (!editor || signal.aborted) return;
    const sites = editedLines(this.fix.edits.filter(edit => edit.source === source)).flat();
    // One edit may span lines that it keeps.
    const diff = this.fix.diff?.find(one => one.source === source)?.lines;
    const isAdded = (code: string) =>
      diff?.some(line => line.change === 'added' && line.text.trim() === code) ?? true;
    const marks = sites
      .filter(({ code }) => code.trim() && isAdded(code.trim()))
      .map(site => ({ site }));
    addMarks(editor, signal, marks);
    signal.addEventListener('abort', () => removeMarks(editor, signal));
    // Scrolling to a cell would take the report out of sight.
    if (this.report.sources[source].kind === 'file') scrollToSite(editor, sites[0]);
  }
}
