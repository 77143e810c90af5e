/** The toolbar button and palette command that put `%%gradwatch` on a cell, or take it off. */
import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, Notification } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';
import { labels } from '../viewer/labels';
import { rewrite } from './apply';
import { icon } from './icon';

const TOGGLE = 'gradwatch:toggle-cell';
const MAGIC_LINE = /^\s*%%gradwatch(?:[ \t].*)?(?:\n|$)/;
/** Unlike `%load_ext`, this prints nothing if the extension is loaded already. */
const LOAD_EXTENSION = 'get_ipython().extension_manager.load_extension("gradwatch")';

export const isWatched = (cell: Cell) => MAGIC_LINE.test(cell.model.sharedModel.getSource());

export const commandsPlugin: JupyterFrontEndPlugin<void> = {
  id: 'gradwatch:commands',
  description: 'Toggles %%gradwatch on a notebook cell.',
  autoStart: true,
  optional: [INotebookTracker, ICommandPalette],
  activate({ commands }, notebooks: INotebookTracker | null, palette: ICommandPalette | null) {
    if (!notebooks) return;
    const codeCell = () => {
      const cell = notebooks.currentWidget?.content.activeCell;
      return cell?.model.type === 'code' && !cell.readOnly ? cell : undefined;
    };
    commands.addCommand(TOGGLE, {
      label: labels.toggleCell,
      caption: labels.toggleCellHint,
      icon: ({ isPalette }) => (isPalette ? undefined : icon),
      describedBy: { args: { type: 'object', properties: { isPalette: { type: 'boolean' } } } },
      isEnabled: () => codeCell() !== undefined,
      async execute() {
        const cell = codeCell();
        if (!cell) return;
        const text = cell.model.sharedModel.getSource();
        if (isWatched(cell)) return rewrite(cell, text.replace(MAGIC_LINE, ''));
        rewrite(cell, `%%gradwatch\n${text}`);
        await loadInKernel(notebooks.currentWidget!);
      },
    });
    notebooks.activeCellChanged.connect(() => commands.notifyCommandChanged(TOGGLE));
    palette?.addItem({ command: TOGGLE, category: 'gradwatch', args: { isPalette: true } });
  },
};

async function loadInKernel({ sessionContext }: NotebookPanel): Promise<void> {
  // Waiting when there is no need would let a quick Shift+Enter reach the kernel first.
  if (!sessionContext.session?.kernel) await sessionContext.ready;
  const request = sessionContext.session?.kernel?.requestExecute({
    code: LOAD_EXTENSION,
    silent: true,
    stop_on_error: false,
  });
  const reply = (await request?.done)?.content;
  if (reply?.status === 'error') {
    Notification.error(labels.kernelLoadFailed(`${reply.ename}: ${reply.evalue}`), {
      autoClose: false,
    });
  }
}
