/** Runs again what a fix needs to take effect. */
import { NotebookActions } from '@jupyterlab/notebook';
import type { Report, Rerun, Source } from '../viewer/report';
import { runSilently } from './kernel';
import type { Sources } from './sources';
import { Refusal, requireSaved } from './targets';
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
    else if (found) cells.push(found.cell);
    else throw new StalePlan(sources.labels.refusals.missing(source.label));
  }
  const failed = report.sources[steps[steps.length - 1].source];
  await runSilently(panel, checking(failed)).catch((error: Error) => {
    const isUnknown = error.message.startsWith('KeyError');
    throw isUnknown ? new StalePlan(sources.labels.refusals.newKernel(failed.label)) : error;
  });
  if (modules.length) await runSilently(panel, reloading(modules));
  const notebook = panel.content;
  notebook.deselectAll();
  for (const cell of cells) {
    notebook.activeCellIndex = notebook.widgets.indexOf(cell);
    // Queued at once, as by Run All: the kernel drops the rest if one fails.
    void NotebookActions.run(notebook, panel.sessionContext);
  }
}

/** JupyterLab asks before it restarts. */
export async function restartAndRun({ notebook, ownCell }: Sources): Promise<void> {
  if (!notebook) return;
  workbench.documents?.openOrReveal(notebook.context.path);
  const { widgets } = notebook.content;
  notebook.content.activeCellIndex = ownCell ? widgets.indexOf(ownCell) : widgets.length - 1;
  await workbench.commands?.execute('notebook:restart-and-run-to-selected');
}
