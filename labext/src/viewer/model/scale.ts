import type { Finding, Report } from '../report';

/** The steps of a finding's places each get about this share of the width. */
const PLACE_SHARE = 0.11;

export interface Phase {
  /** `write` if the run adds nothing to the graph, like an optimizer step on its own. */
  phase: 'forward' | 'write' | 'backward';
  from: number;
  to: number;
}

/** Where each step lies along the lanes, from 0 to 1. */
export class Scale {
  private readonly starts = [0];

  constructor(
    private readonly report: Report,
    finding: Finding | null,
  ) {
    // On an even scale, a long run would draw the save and the write on top of each other.
    const wide = new Set(finding?.places.map(place => place.step));
    const width = Math.max(1, PLACE_SHARE * report.steps.length);
    for (const step of report.steps.keys()) {
      this.starts.push(this.starts[step] + (wide.has(step) ? width : 1));
    }
  }

  /** The point that lies `share` of the way through a step. */
  at(step: number, share: number): number {
    const { starts } = this;
    return (starts[step] * (1 - share) + starts[step + 1] * share) / starts[starts.length - 1];
  }

  /** The runs of backward steps, and of the steps between them. */
  phases(): Phase[] {
    const runs: Phase[] = [];
    const building = new Set(this.report.nodes.map(node => node.step));
    this.report.steps.forEach(({ phase: own }, step) => {
      const phase = own === 'backward' ? own : building.has(step) ? 'forward' : 'write';
      const last = runs.at(-1);
      if (!last || (last.phase === 'backward') !== (phase === 'backward')) {
        runs.push({ phase, from: this.at(step, 0), to: this.at(step, 1) });
        return;
      }
      last.to = this.at(step, 1);
      if (phase === 'forward') last.phase = phase;
    });
    return runs;
  }
}
