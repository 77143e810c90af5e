import { labelsOf, type Labels } from '../labels';
import type { Report, Saved, Site, Write } from '../report';

export interface Save {
  node: number;
  saved: Saved;
}

/** Identifies a source line, whichever expression on it a site points at. */
export const lineKey = (site: Pick<Site, 'source' | 'line'>) => `${site.source}:${site.line}`;

export function append<Key, Value>(map: Map<Key, Value[]>, key: Key, value: Value): void {
  const values = map.get(key);
  if (values) values.push(value);
  else map.set(key, [value]);
}

export const unique = <Value>(values: Iterable<Value>) => [...new Set(values)];

/** A report with the reverse look-ups that its index tables lack. */
export class Tables {
  readonly labels: Labels;
  readonly savesOf: Save[][];
  readonly writesTo: Write[][];
  readonly writesBy: Write[][];
  readonly nodesOfStep = new Map<number, number[]>();
  /** The lines on which something was recorded or that a finding quotes, each with one of its sites. */
  readonly activeLines = new Map<string, number>();
  private readonly graphs = new Map<number | null, Set<number>>();

  constructor(readonly report: Report) {
    this.labels = labelsOf(report);
    this.savesOf = report.tensors.map(() => []);
    this.writesTo = report.tensors.map(() => []);
    this.writesBy = report.operations.map(() => []);
    report.nodes.forEach((node, id) => {
      append(this.nodesOfStep, node.step, id);
      for (const saved of node.saved ?? []) this.savesOf[saved.tensor].push({ node: id, saved });
    });
    for (const write of [...report.writes].sort((a, b) => a.step - b.step)) {
      this.writesTo[write.tensor].push(write);
      this.writesBy[write.operation].push(write);
    }
    const located = [...report.nodes, ...report.operations, ...report.backwards, ...report.steps];
    for (const site of new Set(located.map(one => one.site))) {
      if (site !== undefined) this.activeLines.set(lineKey(report.sites[site]), site);
    }
    const quotes = report.findings.flatMap(one => one.places).flatMap(place => place.quotes ?? []);
    const quoted = new Set(quotes.map(({ site }) => lineKey(site)));
    report.sites.forEach((site, id) => {
      const key = lineKey(site);
      if (quoted.has(key) && !site.library && !this.activeLines.has(key))
        this.activeLines.set(key, id);
    });
  }

  site(id: number | undefined): Site | undefined {
    return id === undefined ? undefined : this.report.sites[id];
  }

  /** A group and those around it, outermost first. */
  groupPath(group: number | undefined): number[] {
    const path = [];
    for (let id = group; id !== undefined; id = this.report.groups[id].parent) path.unshift(id);
    return path;
  }

  /** The nodes that a backward pass can reach; all nodes for `null`. */
  graphOf(backward: number | null): Set<number> {
    let graph = this.graphs.get(backward);
    if (!graph) {
      const { nodes, backwards } = this.report;
      graph = new Set(backward === null ? nodes.keys() : backwards[backward].roots);
      // A set's iterator also visits what is added on the way.
      for (const id of graph) for (const input of nodes[id].inputs ?? []) graph.add(input);
      this.graphs.set(backward, graph);
    }
    return graph;
  }

  /** The names of the leaves that are folded into a node. */
  leavesOf(node: number): string[] {
    const { nodes } = this.report;
    return unique(nodes[node].inputs ?? []).flatMap(input =>
      nodes[input].leaf ? (nodes[input].label ?? []) : [],
    );
  }

  /** A tensor's version once `step` has run; its last version for `null`. */
  versionAt(tensor: number, step: number | null): number {
    const last = this.report.tensors[tensor].version;
    if (step === null) return last;
    const writes = this.writesTo[tensor];
    return writes.findLast(write => write.step <= step)?.after ?? writes[0]?.before ?? last;
  }
}
