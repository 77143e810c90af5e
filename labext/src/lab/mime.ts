/** Draws reports in outputs, and opens `*.gradwatch.json` files. */
import type { IRenderMime } from '@jupyterlab/rendermime';
import { icon } from './icon';
import { ReportRenderer } from './renderer';

const MIME_TYPE = 'application/vnd.gradwatch+json';
const FILE_TYPE = 'gradwatch';
/** Saved workspaces find the viewer by this name, so it is the same in every language. */
const VIEWER_NAME = 'gradwatch report';

const extension: IRenderMime.IExtension = {
  id: 'gradwatch:renderer',
  description: 'Draws gradwatch reports.',
  rendererFactory: {
    // The viewer builds DOM from data, so an untrusted notebook may use it.
    safe: true,
    mimeTypes: [MIME_TYPE],
    createRenderer: options => new ReportRenderer(options),
  },
  // Ahead of widgets and HTML.
  rank: -20,
  // The viewer parses files itself, to say what is wrong with a bad one.
  dataType: 'string',
  fileTypes: [
    {
      name: FILE_TYPE,
      displayName: VIEWER_NAME,
      mimeTypes: [MIME_TYPE],
      extensions: ['.gradwatch.json'],
      // Plain data: JupyterLab fails to start if it can't copy this description as JSON.
      icon: { name: icon.name, svgstr: icon.svgstr },
    },
  ],
  documentWidgetFactoryOptions: {
    name: VIEWER_NAME,
    primaryFileType: FILE_TYPE,
    fileTypes: [FILE_TYPE],
    defaultFor: [FILE_TYPE],
  },
};

export default extension;
