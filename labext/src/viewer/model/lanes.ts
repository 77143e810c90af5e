/** The version history: each tensor's saves, writes and reads, placed along the steps. */
import type { Finding, Place } from '../report';
import type { Scale } from './scale';
import type { Selection } from './selection';
import { append, unique, type Tables } from './tables';

/** Events of one kind that are closer than this share of the lane are drawn as one. */
const CROWDED = 0.015;

export interface LaneEvent {
  kind: 'save' | 'write' | 'read';
  step: number;
  /** From 0 to 1 along the lane. */
  at: number;
  /** The version saved, asked for, or left by the write. */
  version: number;
  /** The version that a write found. */
  before: number;
  by: string;
  /** What each of the events drawn as this one selects. */
  targets: Selection[];
  harmful: boolean;
  place?: Place;
}

/** A stretch in which the tensor kept one version. */
export interface Band {
  from: number;
  to: number;
  step: number;
  version: number;
  /** The write that began it. */
  by?: string;
  harmful: boolean;
}

/** The tensors that matter most come first: the finding's, then others that were written. */
export function laneOrder(tables: Tables, finding: Finding | null): number[] {
  const all = [...tables.report.tensors.keys()];
  const writes = (id: number) => tables.writesTo[id].length;
  const written = all.filter(writes).sort((a, b) => writes(b) - writes(a));
  return unique([
    ...(finding ? [finding.tensor ?? [], finding.also.map(other => other.tensor)].flat() : []),
    ...written.filter(id => tables.savesOf[id].length),
    ...written,
    ...all.filter(id => tables.savesOf[id].length),
  ]);
}

export function buildLane(
  tables: Tables,
  tensor: number,
  finding: Finding | null,
  scale: Scale,
): { events: LaneEvent[]; bands: Band[] } {
  const events = eventsOf(tables, tensor);
  if (finding?.tensor === tensor) numberEvents(events, finding);
  const drawn = thin(spread(events, scale));
  return { events: drawn, bands: bandsOf(drawn) };
}

function eventsOf(tables: Tables, tensor: number): LaneEvent[] {
  const { nodes, operations } = tables.report;
  const events: LaneEvent[] = tables.writesTo[tensor].map(write => ({
    kind: 'write',
    step: write.step,
    at: 0,
    version: write.after,
    before: write.before,
    by: operations[write.operation].label,
    targets: [{ kind: 'operation', id: write.operation }],
    harmful: !operations[write.operation].harmless,
  }));
  // `x * x` saves `x` twice, which is one event.
  const byNode = Map.groupBy(tables.savesOf[tensor], one => `${one.node} ${one.saved.version}`);
  for (const slots of byNode.values()) {
    const { node, saved } = slots.find(one => one.saved.stale_at !== undefined) ?? slots[0];
    const add = (kind: 'save' | 'read', step: number) =>
      events.push({
        kind,
        step,
        at: 0,
        version: saved.version,
        before: saved.version,
        by: nodes[node].name,
        targets: [{ kind: 'node', id: node }],
        harmful: kind === 'read' && saved.stale_at !== undefined && saved.stale_at <= step,
      });
    add('save', nodes[node].step);
    for (const step of saved.read_at ?? []) add('read', step);
  }
  // Within a step, versions give the order; the sort is stable, so a write precedes its saves.
  return events.sort((a, b) => a.step - b.step || a.version - b.version);
}

function numberEvents(events: LaneEvent[], finding: Finding): void {
  const kinds = { saved: 'save', write: 'write', backward: 'read' };
  for (const place of finding.places) {
    const event = events.find(
      ({ kind, step, targets }) =>
        kind === kinds[place.role] &&
        step === place.step &&
        (kind === 'write' || targets[0].id === finding.node.id),
    );
    if (event) event.place = place;
  }
}

/** Shares each step's width among its events. */
function spread(events: LaneEvent[], scale: Scale): LaneEvent[] {
  const byStep = new Map<number, LaneEvent[]>();
  for (const event of events) append(byStep, event.step, event);
  return [...byStep].flatMap(([step, together]) =>
    together.map((event, index) => ({
      ...event,
      at: scale.at(step, (index + 0.5) / together.length),
    })),
  );
}

/** A weight that a loop saves a thousand times must not become a thousand buttons. */
function thin(events: LaneEvent[]): LaneEvent[] {
  const kept: LaneEvent[] = [];
  for (const event of events) {
    const twin = kept.findLast(other => other.kind === event.kind);
    const merges = twin && !event.place && twin.harmful === event.harmful;
    if (!merges || event.at - twin.at >= CROWDED) {
      kept.push(event);
      continue;
    }
    twin.targets.push(...event.targets);
    if (event.kind === 'write') twin.version = event.version;
  }
  return kept;
}

function bandsOf(events: LaneEvent[]): Band[] {
  const starts = events.filter((event, index) => index === 0 || event.kind === 'write');
  return starts.map((event, index) => ({
    from: event.at,
    to: starts[index + 1]?.at ?? 1,
    step: event.step,
    version: event.version,
    by: event.kind === 'write' ? event.by : undefined,
    harmful: event.kind === 'write' && event.harmful,
  }));
}
