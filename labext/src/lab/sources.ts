/** Finds a report's cells and files among the open documents, to mark them and to go there. */
import type { Cell, ICodeCellModel } from '@jupyterlab/cells';
import type { CodeEditor } from '@jupyterlab/codeeditor';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { IRenderMime } from '@jupyterlab/rendermime';
import type { Widget } from '@lumino/widgets';
import { labelsOf, pageLabels, type Labels } from '../viewer/labels';
import type { Place, Report, Site, Source } from '../viewer/report';
import { forEachFileEditor, openFile } from './files';
import { addMarks, goToSite, removeMarks, type Anchor, type Mark } from './marks';
import { hasTwice, lengthAsRun, readsAs } from './text';
import { workbench } from './workbench';

interface OpenCell {
  panel: NotebookPanel;
  cell: Cell;
}

/** A line that is known to have had no twin is found wherever it has gone. */
function anchored(report: Report, site: Site): Anchor {
  const source = report.sources[site.source];
  const isUnique = source.text !== undefined && !hasTwice(source.text, site.code);
  return isUnique ? site : { ...site, length: lengthAsRun(source) };
}

/** A cell's execution count, and 0 for a file. */
export const countOf = ({ kind, label }: Source) =>
  kind === 'cell' ? Number(/\d+/.exec(label)?.[0] ?? 0) : 0;

export class Sources {
  /** The report that the output shows. */
  report?: Report;
  private readonly cells = new Map<Source, OpenCell | undefined>();
  /** A cell that is moved is made anew, with the same id. */
  private readonly ids = new Map<Source, string>();
  private marks: Mark[] = [];
  /** Aborted to take the present marks away. */
  private marking = new AbortController();

  constructor(
    private readonly output: Widget,
    private readonly resolver: IRenderMime.IResolver | null,
  ) {}

  get labels(): Labels {
    return this.report ? labelsOf(this.report) : pageLabels();
  }

  /** A cell that was found by its text stays found when that text is edited. */
  findCell(source: Source): OpenCell | undefined {
    if (this.cells.get(source)?.cell.isDisposed !== false)
      this.cells.set(source, this.search(source));
    const found = this.cells.get(source);
    if (found) this.ids.set(source, found.cell.model.id);
    return found;
  }

  /** The notebook that holds the output, or of whose output it is a second view. */
  get notebook(): NotebookPanel | undefined {
    const { path } = (this.resolver ?? {}) as { path?: string };
    const open = workbench.notebooks?.filter(panel => panel.context.path === path) ?? [];
    return open.find(panel => this.ancestors.has(panel)) ?? open.at(0);
  }

  /** The cell that the output stands under. */
  get ownCell(): Cell | undefined {
    const { ancestors } = this;
    return this.notebook?.content.widgets.find(cell => ancestors.has(cell));
  }

  isOwnCell(source: Source): boolean {
    const { ownCell } = this;
    return source.kind === 'cell' && !!ownCell && this.findCell(source)?.cell === ownCell;
  }

  private get ancestors(): Set<Widget> {
    const ancestors = new Set<Widget>();
    for (let at = this.output.parent; at; at = at.parent) ancestors.add(at);
    return ancestors;
  }

  /** By id, or by text where the cell ran without one, as under nbclient. */
  private search(source: Source): OpenCell | undefined {
    const { notebook, ownCell } = this;
    const isAlike = (cell: Cell) => readsAs(cell.model.sharedModel.getSource(), source.text);
    // A pasted cell has a new id, and a copy of the output that names the original.
    const isNamed = this.report?.sources.some(({ cell_id }) => cell_id === ownCell?.model.id);
    if (notebook && ownCell && !isNamed) {
      const { executionCount } = ownCell.model as ICodeCellModel;
      // A report that the cell loaded from a file may name another notebook's cell of that count.
      const lines = ownCell.model.sharedModel.getSource().split('\n');
      const isKin = source.text?.split('\n').some(line => line.trim() && lines.includes(line));
      if (isAlike(ownCell) || (isKin && source.label === `In [${executionCount}]`))
        return { panel: notebook, cell: ownCell };
    }
    // A copy of a notebook has the same cell ids, so an output keeps to its own notebook.
    const panels = notebook ? [notebook] : (workbench.notebooks?.filter(() => true) ?? []);
    const cells = panels
      .flatMap(panel => panel.content.widgets.map(cell => ({ panel, cell })))
      .filter(({ cell }) => cell.model.type === 'code');
    const alike = cells.filter(({ cell }) => isAlike(cell));
    return (
      cells.find(({ cell }) => cell.model.id === (this.ids.get(source) ?? source.cell_id)) ??
      alike.find(({ cell }) => (cell.model as ICodeCellModel).executionCount === countOf(source)) ??
      alike.at(0)
    );
  }

  async jump(report: Report, target: Site): Promise<boolean> {
    const source = report.sources[target.source];
    const site = anchored(report, target);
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
    this.marks = places.flatMap(({ number, role, title, site }) =>
      site
        ? { number, role, title, site: anchored(report, site), onClick: () => onClick(site) }
        : [],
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
  async serverPath({ path }: Source): Promise<string | undefined> {
    const location = path ? await this.resolver?.resolvePath?.(path) : undefined;
    return location?.scope === 'server' ? location.path : undefined;
  }
}
