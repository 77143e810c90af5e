import { ILabShell, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ISessionContextDialogs } from '@jupyterlab/apputils';
import { IDocumentManager } from '@jupyterlab/docmanager';
import { IEditorTracker } from '@jupyterlab/fileeditor';
import { INotebookTracker, NotebookActions } from '@jupyterlab/notebook';
import { commandsPlugin, isWatched } from './commands';
import { resumeJump } from './files';
import { shieldViewerKeys } from './keys';
import { removeMarks } from './marks';
import { loadEngine, loadViewer } from './renderer';
import { workbench } from './workbench';

const editorsPlugin: JupyterFrontEndPlugin<void> = {
  id: 'gradwatch:editors',
  description: 'Joins gradwatch reports to the cells and files that they name.',
  autoStart: true,
  optional: [ISessionContextDialogs, ILabShell, IDocumentManager, INotebookTracker, IEditorTracker],
  activate(
    _app,
    dialogs: ISessionContextDialogs | null,
    shell: ILabShell | null,
    documents: IDocumentManager | null,
    notebooks: INotebookTracker | null,
    editors: IEditorTracker | null,
  ) {
    Object.assign(workbench, { dialogs, shell, documents, notebooks, editors });
    shieldViewerKeys();
    editors?.widgetAdded.connect((_, widget) => void resumeJump(widget, loadStyles));
    NotebookActions.executionScheduled.connect((_, { cell }) => {
      if (cell.editor) removeMarks(cell.editor);
      // Get the viewer ready while the cell runs.
      if (isWatched(cell)) void loadViewer().then(viewer => viewer.prepare({ loadEngine }));
    });
  },
};

async function loadStyles(): Promise<void> {
  (await import('../viewer/style/install')).installStyles(document.body);
}

export default [editorsPlugin, commandsPlugin];
