import type { ILabShell } from '@jupyterlab/application';
import type { ISessionContextDialogs } from '@jupyterlab/apputils';
import type { IDocumentManager } from '@jupyterlab/docmanager';
import type { IEditorTracker } from '@jupyterlab/fileeditor';
import type { INotebookTracker } from '@jupyterlab/notebook';

/**
 * The application's services. A MIME renderer can't ask for any, so a plugin leaves them here.
 * Notebook 7 has only some of them on each of its pages.
 */
export const workbench: {
  dialogs: ISessionContextDialogs | null;
  shell: ILabShell | null;
  documents: IDocumentManager | null;
  notebooks: INotebookTracker | null;
  editors: IEditorTracker | null;
} = { dialogs: null, shell: null, documents: null, notebooks: null, editors: null };
