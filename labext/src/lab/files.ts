/** Opens and watches the editors of source files. */
import type { CodeEditor } from '@jupyterlab/codeeditor';
import type { IEditorTracker } from '@jupyterlab/fileeditor';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { Site } from '../viewer/report';
import { addMarks, goToSite, type Mark } from './marks';
import { workbench } from './workbench';

type FileWidget = NonNullable<IEditorTracker['currentWidget']>;

/** Notebook 7 opens a file in another browser tab, which learns of the jump through storage. */
const PENDING_JUMP = 'gradwatch:pending-jump';

interface PendingJump {
  path: string;
  site: Site;
  marks: Mark[];
}

async function editorOf(widget: FileWidget): Promise<CodeEditor.IEditor> {
  await Promise.all([widget.revealed, widget.context.ready]);
  return widget.content.editor;
}

export async function openFile(path: string, site: Site, marks: Mark[]): Promise<boolean> {
  const widget = workbench.documents?.openOrReveal(path, 'Editor') as FileWidget | undefined;
  if (!widget) return false;
  if (widget.isAttached) goToSite(await editorOf(widget), site);
  else
    localStorage.setItem(PENDING_JUMP, JSON.stringify({ path, site, marks } satisfies PendingJump));
  return true;
}

export const openedFile = (path: string) =>
  workbench.editors?.find(widget => widget.context.path === path);

/** The file's editor, in sight beside the notebook. None in Notebook 7, whose page has one document. */
export async function openBeside(
  path: string,
  notebook: NotebookPanel | undefined,
): Promise<FileWidget | undefined> {
  const { documents, shell } = workbench;
  if (!documents || !shell) return undefined;
  const beside = { mode: 'split-right', ref: notebook?.id, activate: false } as const;
  const focused = document.activeElement as HTMLElement | null;
  let widget = openedFile(path);
  if (!widget) widget = documents.open(path, 'Editor', undefined, beside) as FileWidget | undefined;
  else if (!widget.isVisible) shell.add(widget, 'main', beside);
  if (widget) await editorOf(widget);
  // JupyterLab 4.1 activates it all the same, and the viewer would not get the key for undo.
  if (widget?.node.contains(document.activeElement)) focused?.focus({ preventScroll: true });
  return widget;
}

/** Finishes a jump that another tab started. `prepare` readies this page for marks. */
export async function resumeJump(widget: FileWidget, prepare: () => Promise<void>): Promise<void> {
  const jump = JSON.parse(localStorage.getItem(PENDING_JUMP) ?? 'null') as PendingJump | null;
  if (jump?.path !== widget.context.path) return;
  const editor = await editorOf(widget);
  if (!widget.isAttached) return;
  localStorage.removeItem(PENDING_JUMP);
  await prepare();
  addMarks(editor, widget, jump.marks);
  goToSite(editor, jump.site);
}

/** Calls `use` with each editor of the file, open now or opened before `signal` aborts. */
export function forEachFileEditor(
  path: string,
  signal: AbortSignal,
  use: (editor: CodeEditor.IEditor) => void,
): void {
  const { editors } = workbench;
  if (!editors || signal.aborted) return;
  const visit = (widget: FileWidget) => {
    if (widget.context.path === path) void editorOf(widget).then(use);
  };
  const onAdded = (_: unknown, widget: FileWidget) => visit(widget);
  editors.forEach(visit);
  editors.widgetAdded.connect(onAdded);
  signal.addEventListener('abort', () => editors.widgetAdded.disconnect(onAdded));
}
