/** The toolbar button and palette command that put `%%gradwatch` on a cell, or take it off. */
import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, Notification } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';
import { pageLabels } from '../viewer/labels';
import { icon } from './icon';
import { runSilently } from './kernel';
import { rewrite } from './text';

const TOGGLE = 'gradwatch:toggle-cell';
const MAGIC_LINE = /^[ \t]*%%gradwatch(?:[ \t].*)?(?:\r?\n|$)/m;
/** Only other cell magics may stand above it. */
const WATCHED = /^(?:\s*%%.*\n)*\s*%%gradwatch(?:\s|$)/;
const LOADS = /^[ \t]*%(?:re)?load_ext[ \t]+gradwatch[ \t]*$/m;
/** Unlike `%load_ext`, this prints nothing if the extension is loaded already. */
const LOAD_EXTENSION = 'get_ipython().extension_manager.load_extension("gradwatch")';

export const isWatched = (cell: Cell) => WATCHED.test(cell.model.sharedModel.getSource());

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
      label: () => pageLabels().toggleCell,
      caption: () => pageLabels().toggleCellHint,
      icon: ({ isPalette }) => (isPalette ? undefined : icon),
      describedBy: { args: { type: 'object', properties: { isPalette: { type: 'boolean' } } } },
      isEnabled: () => codeCell() !== undefined,
      async execute() {
        const cell = codeCell();
        if (!cell) return;
        const shared = cell.model.sharedModel;
        rewrite(shared, toggled(shared.getSource()));
        if (isWatched(cell)) await load(notebooks.currentWidget!, cell);
      },
    });
    notebooks.activeCellChanged.connect(() => commands.notifyCommandChanged(TOGGLE));
    palette?.addItem({ command: TOGGLE, category: 'gradwatch', args: { isPalette: true } });
  },
};

/** The cell without the magic if it had it, and else with the magic as its first line. */
function toggled(text: string): string {
  if (WATCHED.test(text)) return text.replace(MAGIC_LINE, '');
  // IPython takes no cell magic below a comment or code, so such a line moves up.
  const misplaced = MAGIC_LINE.exec(text)?.[0].trim();
  return `${misplaced ?? '%%gradwatch'}\n${text.replace(MAGIC_LINE, '')}`;
}

/** Lets the notebook run after a restart, and the cell run now. */
async function load(panel: NotebookPanel, cell: Cell): Promise<void> {
  const notebook = panel.content;
  const index = notebook.widgets.indexOf(cell);
  const loads = ({ model }: Cell) =>
    model.type === 'code' && LOADS.test(model.sharedModel.getSource());
  if (!notebook.widgets.slice(0, index).some(loads)) {
    const source = '%load_ext gradwatch';
    notebook.model?.sharedModel.insertCell(index, { cell_type: 'code', source });
    notebook.activeCellIndex = index + 1;
  }
  try {
    await runSilently(panel, LOAD_EXTENSION);
  } catch (error) {
    Notification.error(pageLabels().kernelLoadFailed((error as Error).message), {
      autoClose: false,
    });
  }
}
