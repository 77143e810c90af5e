/** Finds a report's cells and files among the open documents, to mark them and to go there. */
import type { Cell } from '@jupyterlab/cells';
import type { CodeEditor } from '@jupyterlab/codeeditor';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { IRenderMime } from '@jupyterlab/rendermime';
import type { Widget } from '@lumino/widgets';
import type { Place, Report, Site, Source } from '../viewer/report';
import { forEachFileEditor, openFile } from './files';
import { addMarks, goToSite, removeMarks, type Mark } from './marks';
import { workbench } from './workbench';

interface OpenCell {
  panel: NotebookPanel;
  cell: Cell;
}

export class Sources {
  private readonly cells = new Map<Source, OpenCell | undefined>();
  private marks: Mark[] = [];
  /** Aborted to take the present marks away. */
  private marking = new AbortController();

  constructor(
    private readonly output: Widget,
    private readonly resolver: IRenderMime.IResolver | null,
  ) {}

  /** A cell that was found by its text stays found when that text is edited. */
  findCell(source: Source): OpenCell | undefined {
    if (this.cells.get(source)?.cell.isDisposed !== false)
      this.cells.set(source, this.search(source));
    return this.cells.get(source);
  }

  /** By id, or by text where the cell ran without one, as under nbclient. */
  private search(source: Source): OpenCell | undefined {
    const ancestors = new Set<Widget>();
    for (let at = this.output.parent; at; at = at.parent) ancestors.add(at);
    const open = workbench.notebooks?.filter(() => true) ?? [];
    // A copy of a notebook has the same cell ids, so an output keeps to its own notebook.
    const own = open.filter(panel => ancestors.has(panel));
    const cells = (own.length ? own : open).flatMap(panel =>
      panel.content.widgets.map(cell => ({ panel, cell })),
    );
    const alike = cells.filter(({ cell }) => cell.model.sharedModel.getSource() === source.text);
    return (
      cells.find(({ cell }) => cell.model.id === source.cell_id) ??
      alike.find(({ cell }) => ancestors.has(cell)) ??
      alike.at(0)
    );
  }

  async jump(report: Report, site: Site): Promise<boolean> {
    const source = report.sources[site.source];
    if (source.kind === 'file') {
      const path = await this.serverPath(source);
      const marks = this.marks.filter(mark => mark.site.source === site.source);
      return path !== undefined && openFile(path, site, marks);
    }
    const found = this.findCell(source);
    if (!found) return false;
    const { panel, cell } = found;
    const notebook = panel.content;
    if (!panel.isVisible) workbench.documents?.openOrReveal(panel.context.path);
    cell.inputHidden = false;
    notebook.deselectAll();
    notebook.activeCellIndex = notebook.widgets.indexOf(cell);
    await notebook.scrollToItem(notebook.activeCellIndex);
    await cell.ready;
    if (cell.editor) goToSite(cell.editor, site);
    return true;
  }

  mark(report: Report, places: Place[], onClick: (site: Site) => void): void {
    this.unmark();
    const { signal } = (this.marking = new AbortController());
    this.marks = places.flatMap(({ number, title, site }) =>
      site ? { number, title, site, onClick: () => onClick(site) } : [],
    );
    report.sources.forEach((source, id) => {
      const marks = this.marks.filter(mark => mark.site.source === id);
      if (!marks.length) return;
      const markEditor = (editor: CodeEditor.IEditor | null) => {
        if (!editor || signal.aborted) return;
        addMarks(editor, signal, marks);
        signal.addEventListener('abort', () => removeMarks(editor, signal));
      };
      if (source.kind === 'file') {
        void this.serverPath(source).then(
          path => path && forEachFileEditor(path, signal, markEditor),
        );
        return;
      }
      const cell = this.findCell(source)?.cell;
      void cell?.ready.then(() => markEditor(cell.editor));
    });
  }

  unmark(): void {
    this.marking.abort();
  }

  /** A file's path as the Jupyter server names it, if it serves that file. */
  private async serverPath({ path }: Source): Promise<string | undefined> {
    const location = path ? await this.resolver?.resolvePath?.(path) : undefined;
    return location?.scope === 'server' ? location.path : undefined;
  }
}
