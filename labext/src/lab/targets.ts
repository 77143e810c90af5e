/** The cells and files that a fix edits, behind one interface. */
import type { CodeEditor } from '@jupyterlab/codeeditor';
import type { Source } from '../viewer/report';
import { openBeside, openedFile } from './files';
import type { Sources } from './sources';
import { rewrite, withNewlines, type SharedText } from './text';
import { workbench } from './workbench';

export interface Target {
  read(): string;
  /** A file is saved too, since the kernel reads it from the disk. */
  write(text: string): Promise<void> | void;
  /** A file that has no editor on this page has neither. */
  shared?: SharedText;
  editor?: () => Promise<CodeEditor.IEditor | null>;
}

/** Its message tells the user why. */
export class Refusal extends Error {}

export function openTarget(sources: Sources, source: Source): Promise<Target> | Target {
  return source.kind === 'cell' ? cellTarget(sources, source) : fileTarget(sources, source);
}

function cellTarget(sources: Sources, source: Source): Target {
  const { refusals } = sources.labels;
  // Copies of a notebook have the same cells, and a report does not say which one it is from.
  if (!sources.notebook) throw new Refusal(refusals.noNotebook);
  const cell = sources.findCell(source)?.cell;
  if (!cell) throw new Refusal(refusals.missing(source.label));
  if (cell.readOnly) throw new Refusal(refusals.readOnly(source.label));
  const shared = cell.model.sharedModel;
  return {
    shared,
    read: () => withNewlines(shared.getSource()),
    write: text => {
      cell.inputHidden = false;
      rewrite(shared, text);
    },
    editor: () => cell.ready.then(() => cell.editor),
  };
}

async function fileTarget(sources: Sources, source: Source): Promise<Target> {
  const { refusals } = sources.labels;
  const path = await sources.serverPath(source);
  const contents = workbench.documents?.services.contents;
  const notServed = new Refusal(refusals.notServed(source.path ?? source.label));
  if (!path || !contents) throw notServed;
  const file = await contents
    .get(path, { type: 'file', format: 'text', content: true })
    .catch((error: Error & { response?: Response }) => {
      throw error.response?.status === 404 ? notServed : error;
    });
  if (!file.writable) throw new Refusal(refusals.readOnly(source.label));
  const stored = file.content as string;
  let text = withNewlines(stored);

  const widget = await openBeside(path, sources.notebook);
  if (!widget) {
    return {
      read: () => text,
      write: async wanted => {
        const content = stored.includes('\r\n') ? wanted.replaceAll('\n', '\r\n') : wanted;
        await contents.save(path, { type: 'file', format: 'text', content });
        text = wanted;
      },
    };
  }
  const { context, content } = widget;
  const shared = content.model.sharedModel;
  if (!context.model.dirty && shared.getSource() !== text) await context.revert();
  return {
    shared,
    read: () => shared.getSource(),
    write: async wanted => {
      // Saving would also store the user's own typing, which they may not be done with.
      if (![text, wanted].includes(shared.getSource()))
        throw new Refusal(refusals.unsaved(source.label));
      rewrite(shared, wanted);
      try {
        await context.save();
      } catch (error) {
        rewrite(shared, text);
        throw error;
      }
      text = wanted;
    },
    editor: () => Promise.resolve(content.editor),
  };
}

/** Refuses while an editor holds more of the file than a reload would find. */
export async function requireSaved(sources: Sources, source: Source): Promise<void> {
  const path = await sources.serverPath(source);
  if (path && openedFile(path)?.context.model.dirty)
    throw new Refusal(sources.labels.refusals.unsaved(source.label));
}
