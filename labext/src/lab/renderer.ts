import type { IRenderMime } from '@jupyterlab/rendermime';
import { Widget } from '@lumino/widgets';
import type { Host } from '../viewer/host';
import { markedPlaces } from '../viewer/model/places';
import type { Mounted } from '../viewer/mount';
import type { Finding, Report } from '../viewer/report';
import { applyFix } from './apply';
import { Sources } from './sources';

export const loadViewer = () => import('../viewer/mount');
export const loadEngine = async () => (await import('layout-worker-source')).default;

/** One report in JupyterLab: the viewer, joined to the editors around it. */
export class ReportRenderer extends Widget implements IRenderMime.IRenderer {
  private readonly mimeType: string;
  private readonly sources: Sources;
  private viewer?: Mounted;
  private shown?: { report: Report; finding: Finding | null };
  private isMarked = false;

  constructor({ mimeType, resolver }: IRenderMime.IRendererOptions) {
    super();
    this.mimeType = mimeType;
    this.sources = new Sources(this, resolver);
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const { mount } = await loadViewer();
    if (this.isDisposed) return;
    this.viewer?.dispose();
    const host: Host = {
      loadEngine,
      fill: this.parent?.hasClass('jp-MimeDocument'),
      jump: (report, site) => this.sources.jump(report, site),
      applyFix: (report, fix) => {
        const source = report.sources[fix.edits[0].source];
        return applyFix(this.sources.findCell(source)?.cell, source, fix);
      },
      showFinding: (report, finding) => {
        this.shown = { report, finding };
        this.isMarked = false;
        this.markEditors();
      },
    };
    this.viewer = mount(this.node, model.data[this.mimeType], host);
  }

  override dispose(): void {
    this.viewer?.dispose();
    this.sources.unmark();
    super.dispose();
  }

  protected override onAfterAttach(): void {
    this.markEditors();
  }

  /** An output doesn't know its notebook until it is on the page. */
  private markEditors(): void {
    if (!this.shown || this.isMarked || !this.isAttached) return;
    this.isMarked = true;
    const { report, finding } = this.shown;
    this.sources.mark(report, markedPlaces(finding), site => this.viewer?.state?.selectLine(site));
  }
}
