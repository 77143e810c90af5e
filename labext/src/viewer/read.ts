/** Turns whatever a host was given into a report, or says why it is not one. */
import type { ErrorObject } from 'ajv';
import validate from 'report-validator';
import { pageLabels } from './labels';
import type { Report } from './report';
import { upgrade } from './upgrade';

/** The format of a large report, whose long tables are compressed. */
const PACKED = 2;

export class UnreadableReport extends Error {}

export async function readReport(data: unknown): Promise<Report> {
  const stored = typeof data === 'string' ? parse(data) : data;
  if (!isRecord(stored) || typeof stored.schema !== 'number' || stored.schema < 1) {
    throw new UnreadableReport(pageLabels().notReport);
  }
  if (stored.schema > PACKED)
    throw new UnreadableReport(pageLabels().newerSchema({ schema: stored.schema, newest: PACKED }));
  const value: unknown = stored.schema === PACKED ? await unpack(stored) : stored;
  if (!validate(value)) throw new UnreadableReport(describe(validate.errors![0]));
  const report = value as Report;
  report.groups.forEach(({ parent }, id) => {
    // Walking up from a group must end.
    if (parent !== undefined && parent >= id) {
      throw new UnreadableReport(pageLabels().danglingIndex(`groups[${id}].parent`));
    }
  });
  return upgrade(report);
}

async function unpack({ packed, ...rest }: Record<string, unknown>): Promise<unknown> {
  try {
    const text = atob(packed as string);
    const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
    const json = new Response(bytes).body!.pipeThrough(new DecompressionStream('gzip'));
    return { ...rest, ...((await new Response(json).json()) as object), schema: 1 };
  } catch {
    throw new UnreadableReport(pageLabels().badPacking);
  }
}

function describe({ keyword, instancePath, params }: ErrorObject): string {
  const pointer =
    keyword === 'required' ? `${instancePath}/${params.missingProperty}` : instancePath;
  const path = pointer
    .replace(/\/(\d+)/g, '[$1]')
    .replaceAll('/', '.')
    .slice(1);
  return keyword === 'indexInto'
    ? pageLabels().danglingIndex(path)
    : pageLabels().missingField(path);
}

function parse(json: string): unknown {
  if (!json.trim()) throw new UnreadableReport(pageLabels().emptyFile);
  try {
    return JSON.parse(json);
  } catch (error) {
    throw new UnreadableReport(
      isUnfinished(json) ? pageLabels().truncated : pageLabels().notJson((error as Error).message),
    );
  }
}

/** Browsers word their JSON errors differently, so look for an object that never closes. */
function isUnfinished(json: string): boolean {
  const bare = json.replace(/\\./g, '').replace(/"[^"]*("|$)/g, '');
  return bare.trimStart().startsWith('{') && bare.split('{').length > bare.split('}').length;
}

function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}
