import type { Finding, Place } from '../report';
import type { Box } from './scene';
import type { Tables } from './tables';

/** How far the replay has come. With no step, everything has happened. */
export class Moment {
  /** The nodes that this step makes, writes with, or runs backward. */
  readonly current: Set<number>;
  private readonly visited = new Set<number>();
  private readonly failed: number | undefined;

  constructor(
    private readonly tables: Tables,
    private readonly finding: Finding | null,
    readonly step: number | null,
  ) {
    this.current = new Set(step === null ? [] : nodesAt(tables, step));
    const { steps } = tables.report;
    if (step === null || steps[step].backward === undefined) return;
    for (const earlier of steps.slice(0, step + 1)) {
      if (earlier.backward !== steps[step].backward) continue;
      for (const node of earlier.visits ?? []) this.visited.add(node);
    }
    if (steps[step].fails) this.failed = steps[step].visits?.at(-1);
  }

  reached(step: number | undefined): boolean {
    return this.step === null || step === undefined || step <= this.step;
  }

  /** The finding's place with this role, once the replay has come to it. */
  place(role: Place['role']): Place | undefined {
    return this.finding?.places.find(place => place.role === role && this.reached(place.step));
  }

  progress(box: Box): 'future' | 'made' | 'current' | 'visited' | 'failed' {
    if (this.step === null) return 'made';
    if (box.kind === 'tensor' || box.kind === 'writer') {
      const role = box.kind === 'tensor' ? 'saved' : 'write';
      const step = this.finding?.places.find(place => place.role === role)?.step;
      return !this.reached(step) ? 'future' : step === this.step ? 'current' : 'made';
    }
    const { nodes } = this.tables.report;
    if (box.nodes.some(id => id === this.failed)) return 'failed';
    if (box.nodes.some(id => this.visited.has(id))) return 'visited';
    if (box.nodes.some(id => this.current.has(id))) return 'current';
    return box.nodes.some(id => this.reached(nodes[id].step)) ? 'made' : 'future';
  }
}

/** The nodes that a step is about. */
export function nodesAt(tables: Tables, step: number): number[] {
  const { nodes, steps, writes } = tables.report;
  const made = (tables.nodesOfStep.get(step) ?? []).filter(id => !nodes[id].leaf);
  const writers = writes.flatMap(write => (write.step === step ? (write.node ?? []) : []));
  return [...made, ...writers, ...(steps[step].visits ?? [])];
}
