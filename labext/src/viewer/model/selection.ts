/** One selected thing, and what lights up with it in the graph, the history and the source. */
import type { Report } from '../report';
import { lineKey, type Tables } from './tables';

const TABLE_OF = {
  node: 'nodes',
  tensor: 'tensors',
  operation: 'operations',
  site: 'sites',
} as const;

/** An entry of one of the report's tables. The widget shares it with Python in this form. */
export interface Selection {
  kind: keyof typeof TABLE_OF;
  id: number;
}

export interface Highlight {
  nodes: Set<number>;
  tensors: Set<number>;
  operations: Set<number>;
  lines: Set<string>;
}

export function exists(report: Report, { kind, id }: Selection): boolean {
  return report[TABLE_OF[kind]]?.[id] !== undefined;
}

export function highlightOf(tables: Tables, selection: Selection | null): Highlight {
  const { report } = tables;
  const lit: Highlight = {
    nodes: new Set(),
    tensors: new Set(),
    operations: new Set(),
    lines: new Set(),
  };
  const addLine = (site: number | undefined) => {
    if (site !== undefined) lit.lines.add(lineKey(report.sites[site]));
  };
  const addNode = (id: number) => {
    lit.nodes.add(id);
    addLine(report.nodes[id].site);
  };
  const addOperation = (id: number) => {
    lit.operations.add(id);
    addLine(report.operations[id].site);
  };
  const followNode = (id: number) => {
    addNode(id);
    for (const saved of report.nodes[id].saved ?? []) lit.tensors.add(saved.tensor);
    for (const write of report.writes) {
      if (write.node !== id) continue;
      lit.tensors.add(write.tensor);
      addOperation(write.operation);
    }
  };
  const followOperation = (id: number) => {
    addOperation(id);
    for (const write of tables.writesBy[id]) {
      lit.tensors.add(write.tensor);
      if (write.node !== undefined) addNode(write.node);
    }
  };

  switch (selection?.kind) {
    case 'node':
      followNode(selection.id);
      break;
    case 'operation':
      followOperation(selection.id);
      break;
    case 'tensor':
      lit.tensors.add(selection.id);
      for (const save of tables.savesOf[selection.id]) addNode(save.node);
      for (const write of tables.writesTo[selection.id]) {
        addOperation(write.operation);
        if (write.node !== undefined) addNode(write.node);
      }
      break;
    case 'site': {
      const key = lineKey(report.sites[selection.id]);
      const isHere = ({ site }: { site?: number }) =>
        site !== undefined && lineKey(report.sites[site]) === key;
      report.nodes.forEach((node, id) => isHere(node) && !node.leaf && followNode(id));
      report.operations.forEach((operation, id) => isHere(operation) && followOperation(id));
      for (const backward of report.backwards.filter(isHere)) {
        if (backward.failed_at !== undefined) followNode(backward.failed_at);
      }
      lit.lines = new Set([key]);
    }
  }
  return lit;
}
