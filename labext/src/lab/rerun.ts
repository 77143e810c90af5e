/** Runs again what a fix needs to take effect. */
import type { Cell, ICodeCellModel } from '@jupyterlab/cells';
import { NotebookActions, type Notebook, type NotebookPanel } from '@jupyterlab/notebook';
import type { Report, Rerun, Source } from '../viewer/report';
import { runSilently } from './kernel';
import { countOf, type Sources } from './sources';
import { Refusal, requireSaved } from './targets';
import { withNewlines } from './text';
import { workbench } from './workbench';

/** It leaves no name behind, and skips a module that a restarted kernel has yet to import. */
const reloading = (modules: string[]) =>
  `[__import__("importlib").reload(module) for module in ` +
  `map(__import__("sys").modules.get, ${JSON.stringify(modules)}) if module]`;

/** The steps no longer lead to the state that the report is of, so only a restart does. */
export class StalePlan extends Refusal {}

/** It raises KeyError in a kernel that has not run this cell, and in one that has yet to load gradwatch. */
const checking = ({ label, text }: Source) =>
  `__import__("sys").modules["gradwatch.trace.sources"].require_cell(` +
  `*__import__("json").loads(${JSON.stringify(JSON.stringify([label, text]))}))`;

export async function runSteps(steps: Rerun[], report: Report, sources: Sources): Promise<void> {
  const panel = sources.notebook!;
  if (!panel.sessionContext.session?.kernel) throw new Refusal(sources.labels.refusals.noKernel);
  const modules = steps.flatMap(step => step.module ?? []);
  const cells = [];
  for (const step of steps) {
    const source = report.sources[step.source];
    const found = step.module ? undefined : sources.findCell(source);
    if (step.module) await requireSaved(sources, source);
    else if (!found) throw new StalePlan(sources.labels.refusals.missing(source.label));
    else if (isSplit(found.cell, source, panel.content))
      throw new StalePlan(sources.labels.refusals.split(source.label));
    else cells.push(found.cell);
  }
  const failed = report.sources[steps[steps.length - 1].source];
  await runSilently(panel, checking(failed)).catch((error: Error) => {
    const isUnknown = error.message.startsWith('KeyError');
    throw isUnknown ? new StalePlan(sources.labels.refusals.newKernel(failed.label)) : error;
  });
  if (modules.length) await runSilently(panel, reloading(modules));
  queue(panel, cells);
}

/** All at once, as by Run All: the kernel drops the rest if one fails. */
function queue({ content: notebook, sessionContext }: NotebookPanel, cells: Cell[]): void {
  notebook.deselectAll();
  notebook.activeCellIndex = notebook.widgets.indexOf(cells.at(-1)!);
  void NotebookActions.runCells(notebook, cells, sessionContext);
}

/** A line that it had when it ran now stands in a neighbour instead. */
function isSplit(cell: Cell, { text = '' }: Source, { widgets }: Notebook): boolean {
  const linesOf = (one?: Cell) =>
    withNewlines(one?.model.sharedModel.getSource() ?? '').split('\n');
  const [own, at] = [linesOf(cell), widgets.indexOf(cell)];
  const beside = [widgets[at - 1], widgets[at + 1]].filter(isUnrun).flatMap(linesOf);
  const gone = withNewlines(text)
    .split('\n')
    .filter(line => line.trim() && !own.includes(line));
  return gone.some(line => beside.includes(line));
}

const isUnrun = (cell?: Cell) =>
  cell?.model.type === 'code' && (cell.model as ICodeCellModel).executionCount === null;

/** JupyterLab asks before it restarts. */
export async function restartAndRun(report: Report, sources: Sources): Promise<void> {
  const panel = sources.notebook!;
  // In another view of the output, "here" is the last cell that the report knows of.
  const newest = report.sources.toSorted((a, b) => countOf(a) - countOf(b)).at(-1)!;
  const last = sources.ownCell ?? sources.findCell(newest)?.cell;
  if (!last) throw new Refusal(sources.labels.refusals.missing(newest.label));
  if (!(await workbench.dialogs?.restart(panel.sessionContext))) return;
  const { widgets } = panel.content;
  queue(panel, widgets.slice(0, widgets.indexOf(last) + 1));
}
