/** Turns whatever a host was given into a report, or says why it is not one. */
import { labels } from './labels';
import type { Report } from './report';

export class UnreadableReport extends Error {}

type Check = (value: unknown, path: string) => void;

export function readReport(data: unknown): Report {
  const value = typeof data === 'string' ? parse(data) : data;
  if (!isRecord(value) || typeof value.schema !== 'number' || value.schema < 1) {
    throw new UnreadableReport(labels.notReport);
  }
  if (value.schema > 1) throw new UnreadableReport(labels.newerSchema(value.schema));
  reportCheck(value)(value, '');
  const report = value as unknown as Report;
  report.groups.forEach(({ parent }, id) => {
    // Walking up from a group must end.
    if (parent !== undefined && parent >= id) {
      throw new UnreadableReport(labels.danglingIndex(`groups[${id}].parent`));
    }
  });
  return report;
}

function parse(json: string): unknown {
  if (!json.trim()) throw new UnreadableReport(labels.emptyFile);
  try {
    return JSON.parse(json);
  } catch (error) {
    throw new UnreadableReport(
      isUnfinished(json) ? labels.truncated : labels.notJson((error as Error).message),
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

function demand(holds: boolean, path: string): asserts holds {
  if (!holds) throw new UnreadableReport(labels.missingField(path));
}

const text: Check = (value, path) => demand(typeof value === 'string', path);
const number: Check = (value, path) => demand(typeof value === 'number', path);

/** A field that may be left out. */
function optional(check: Check): Check {
  return (value, path) => (value === undefined ? undefined : check(value, path));
}

function nullable(check: Check): Check {
  return (value, path) => (value === null ? undefined : check(value, path));
}

function list(check: Check): Check {
  return (value, path) => {
    demand(Array.isArray(value), path);
    (value as unknown[]).forEach((item, index) => check(item, `${path}[${index}]`));
  };
}

function record(fields: Record<string, Check>): Check {
  return (value, path) => {
    demand(isRecord(value), path);
    for (const [name, check] of Object.entries(fields)) {
      check(value[name], path ? `${path}.${name}` : name);
    }
  };
}

/** Checks what drawing relies on, above all the indexes. Python holds the complete schema. */
function reportCheck(report: Record<string, unknown>): Check {
  const index = (table: keyof Report): Check => {
    return (value, path) => {
      const rows = report[table];
      demand(Array.isArray(rows), table);
      number(value, path);
      if (rows[value as number] === undefined)
        throw new UnreadableReport(labels.danglingIndex(path));
    };
  };
  const [node, tensor, step] = [index('nodes'), index('tensors'), index('steps')];
  const site = record({ line: number, code: text, source: index('sources') });
  const located = { site: optional(index('sites')), stack: optional(index('stacks')) };
  const edit = record({ source: index('sources'), line: number, old: text, new: text });
  const finding = record({
    headline: text,
    summary: text,
    places: list(record({ number, text, site: nullable(site), between: optional(list(site)) })),
    node: record({ id: nullable(node) }),
    saved: record({}),
    writes: list(record({ node: nullable(node), site: nullable(site) })),
    backward: record({ id: nullable(index('backwards')) }),
    tensor: nullable(tensor),
    also: list(record({ node, tensor })),
    captions: record({ node: text, writer: text, writer_detail: text, tensor: text }),
    explanation: list(text),
    alias_chain: list(record({ text, site: nullable(site) })),
    innocent: list(text),
    warnings: list(record({ remedy: text, why: text })),
    fixes: list(record({ title: text, effect: text, edits: list(edit) })),
  });
  return record({
    status: text,
    headline: text,
    summary: text,
    notices: list(text),
    sources: list(record({ label: text, text: optional(text) })),
    sites: list(site),
    stacks: list(list(index('sites'))),
    nodes: list(
      record({
        ...located,
        name: text,
        op: text,
        step,
        inputs: optional(list(node)),
        group: optional(index('groups')),
        saved: optional(list(record({ tensor, version: number, read_at: optional(list(step)) }))),
      }),
    ),
    groups: list(record({ label: text, detail: text, parent: optional(index('groups')) })),
    tensors: list(record({ name: text, shape: list(number), version: number })),
    writes: list(record({ tensor, step, operation: index('operations'), node: optional(node) })),
    operations: list(record({ ...located, label: text, verdict: text })),
    backwards: list(record({ ...located, label: text, roots: list(node) })),
    steps: list(record({ ...located, text, visits: optional(list(node)) })),
    findings: list(finding),
    opening_backward: optional(index('backwards')),
  });
}
