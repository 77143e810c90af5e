import type { IRenderMime } from '@jupyterlab/rendermime';
import { Widget } from '@lumino/widgets';
import type { Host } from '../viewer/host';
import { markedPlaces } from '../viewer/model/places';
import type { Mounted } from '../viewer/mount';
import type { Finding, Fix, Report } from '../viewer/report';
import { undoKeyOf } from './keys';
import { LabRepair } from './repair';
import { Sources } from './sources';

export const loadViewer = () => import('../viewer/mount');
export const loadEngine = async () => (await import('layout-worker-source')).default;

/** One report in JupyterLab: the viewer, joined to the editors around it. */
export class ReportRenderer extends Widget implements IRenderMime.IRenderer {
  private readonly mimeType: string;
  private readonly sources: Sources;
  private readonly repairs = new Map<Fix, LabRepair>();
  private lastApplied?: LabRepair;
  private viewer?: Mounted;
  private shown?: { report: Report; finding: Finding | null };
  private isMarked = false;

  constructor({ mimeType, resolver }: IRenderMime.IRendererOptions) {
    super();
    this.mimeType = mimeType;
    this.sources = new Sources(this, resolver);
    // The notebook would make this cell the active one again, after a jump to another.
    this.node.addEventListener('dblclick', event => event.stopPropagation());
    this.node.addEventListener('keydown', event => {
      const action = undoKeyOf(event);
      if (!action) return;
      event.preventDefault();
      void (action === 'undo' ? this.lastApplied?.undo() : this.lastApplied?.apply());
    });
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const { mount } = await loadViewer();
    if (this.isDisposed) return;
    this.viewer?.dispose();
    const host: Host = {
      loadEngine,
      fill: this.parent?.hasClass('jp-MimeDocument'),
      jump: (report, site) => this.sources.jump(report, site),
      repairOf: (report, fix) => this.repairOf(report, fix),
      showFinding: (report, finding) => {
        this.sources.report = report;
        this.shown = { report, finding };
        this.isMarked = false;
        this.markEditors();
      },
    };
    const data = model.data[this.mimeType];
    // The server leaves a file's byte order mark in its text.
    this.viewer = await mount(this.node, typeof data === 'string' ? data.trimStart() : data, host);
    if (this.isDisposed) this.viewer.dispose();
  }

  override dispose(): void {
    this.viewer?.dispose();
    this.sources.unmark();
    this.repairs.forEach(repair => repair.dispose());
    super.dispose();
  }

  protected override onAfterAttach(): void {
    this.markEditors();
  }

  private repairOf(report: Report, fix: Fix): LabRepair {
    const repair: LabRepair =
      this.repairs.get(fix) ??
      new LabRepair(report, fix, this.sources, () => (this.lastApplied = repair));
    this.repairs.set(fix, repair);
    return repair;
  }

  /** An output doesn't know its notebook until it is on the page. */
  private markEditors(): void {
    if (!this.shown || this.isMarked || !this.isAttached) return;
    this.isMarked = true;
    const { report, finding } = this.shown;
    this.sources.mark(report, markedPlaces(finding), site => this.viewer?.state?.selectLine(site));
  }
}
