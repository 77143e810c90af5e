/** What the user is looking at, and every action that changes it. */
import { batch, computed, signal } from '@preact/signals';
import type { Host } from './host';
import { Moment, nodesAt } from './model/moment';
import { withoutOutcome } from './model/question';
import { Scale } from './model/scale';
import { buildScene, groupKey } from './model/scene';
import { exists, highlightOf, type Selection } from './model/selection';
import { lineKey, Tables } from './model/tables';
import type { Quiz, Report, Site } from './report';

/** A replay draws every node, and not one pass's graph, if that takes no more boxes than this. */
const REPLAY_BOXES = 150;

/** What the camera should do once the graph is laid out. */
export type Aim =
  { kind: 'focus' | 'fit' } | { kind: 'show'; keys: string[] } | { kind: 'hold'; key: string };

export class ViewerState {
  readonly quiz: Quiz | undefined;
  private readonly whole: Tables;
  private readonly question = computed(() => new Tables(withoutOutcome(this.whole)));

  readonly findingIndex = signal<number | null>(null);
  readonly backward = signal<number | null>(null);
  readonly open = signal<ReadonlySet<number>>(new Set());
  readonly selection = signal<Selection | null>(null);
  readonly step = signal<number | null>(null);
  readonly playing = signal(false);
  readonly forwardNames = signal(false);
  readonly presenting = signal(false);
  /** The outcome is kept back: `report` and `tables` then hold only what came before it. */
  readonly concealed = signal(false);
  readonly prediction = signal<Quiz['answer'] | null>(null);
  /** An index into the quiz's lines. */
  readonly blamedLine = signal<number | null>(null);
  readonly storyTab = signal<'diagnosis' | 'source'>('diagnosis');
  readonly aim = signal<Aim>({ kind: 'focus' });
  /** Why the user's last request came to nothing. */
  readonly complaint = signal('');

  readonly finding = computed(() =>
    this.findingIndex.value === null ? null : this.report.findings[this.findingIndex.value],
  );
  private readonly fault = computed(() => this.finding.value?.drawing);
  readonly scene = computed(() => this.sceneOf(this.backward.value));
  readonly scale = computed(() => new Scale(this.report, this.finding.value));
  readonly highlight = computed(() => highlightOf(this.tables, this.selection.value));
  readonly moment = computed(() => new Moment(this.tables, this.finding.value, this.step.value));

  constructor(
    report: Report,
    readonly host: Host,
  ) {
    this.whole = new Tables(report);
    this.quiz = report.quiz;
    this.conceal(this.quiz !== undefined);
  }

  get tables(): Tables {
    return this.concealed.value ? this.question.value : this.whole;
  }

  get report(): Report {
    return this.tables.report;
  }

  /** The indexes of the findings that are shown in full. */
  get alarms(): number[] {
    return this.report.findings.flatMap((finding, index) => (finding.quiet ? [] : index));
  }

  get canConceal(): boolean {
    return this.quiz !== undefined || this.presenting.value || this.concealed.value;
  }

  /** Shows a finding, or none, with only the way to it unfolded. */
  showFinding(index: number | null): void {
    batch(() => {
      this.findingIndex.value = index;
      this.selection.value = null;
      const usual = this.report.groups.flatMap((group, id) => (group.open ? id : []));
      this.open.value = new Set(this.fault.value?.open ?? usual);
      this.leaveReplay();
    });
  }

  /** Moves among the alarms, and wraps around. */
  turnFinding(by: 1 | -1): void {
    const { alarms } = this;
    if (alarms.length < 2) return;
    const position = alarms.indexOf(this.findingIndex.value ?? -1);
    this.showFinding(alarms[(position + by + alarms.length) % alarms.length]);
  }

  /** Brings the fault back into the picture. */
  focus(): void {
    const fault = this.fault.value;
    batch(() => {
      if (fault && !this.holdsFault(this.backward.value)) this.backward.value = fault.backward;
      this.unfoldTo(fault?.nodes.map(({ node }) => node) ?? []);
      this.aim.value = { kind: 'focus' };
    });
  }

  chooseBackward(backward: number | null): void {
    batch(() => {
      this.backward.value = backward;
      // The fault of another pass would hang in this graph with no edge to it.
      const belongs = (index: number) => this.report.findings[index].backward.id === backward;
      const current = this.findingIndex.value;
      const other = this.alarms.find(belongs);
      if (other !== undefined && (current === null || !belongs(current))) this.showFinding(other);
      this.aim.value = { kind: 'focus' };
    });
  }

  toggleGroup(group: number): void {
    const open = new Set(this.open.value);
    if (!open.delete(group)) open.add(group);
    batch(() => {
      this.open.value = open;
      this.aim.value = { kind: 'hold', key: groupKey(group) };
    });
  }

  /** Selects something, and brings one of its nodes into the picture if none is there. */
  select(selection: Selection | null): void {
    batch(() => {
      this.selection.value = selection && exists(this.report, selection) ? selection : null;
      if (!this.selection.value) return;
      const { nodes, operations, tensors } = this.highlight.value;
      const drawn = this.scene.value.boxes.filter(
        ({ kind, id }) =>
          (kind === 'node' && nodes.has(id)) ||
          (kind === 'writer' && operations.has(id)) ||
          (kind === 'tensor' && selection?.kind === 'tensor' && tensors.has(id)),
      );
      const own = drawn.find(box => box.kind === selection?.kind) ?? drawn.find(box => box.role);
      const box = own ?? drawn.at(0);
      if (box) this.aim.value = { kind: 'show', keys: [box.key] };
      else if (nodes.size) this.revealNode([...nodes][0]);
    });
  }

  selectLine(site: Site): void {
    const id = this.tables.activeLines.get(lineKey(site));
    if (id !== undefined) this.select({ kind: 'site', id });
  }

  revealGroup(group: number): void {
    const { tables } = this;
    const members = this.report.nodes.flatMap((node, id) =>
      tables.groupPath(node.group).includes(group) ? id : [],
    );
    batch(() => {
      this.includeAny(members);
      this.open.value = new Set([...this.open.value, ...tables.groupPath(group)]);
      this.aim.value = { kind: 'show', keys: [groupKey(group)] };
    });
  }

  goToStep(wanted: number): void {
    const last = this.report.steps.length - 1;
    if (last < 0) return;
    const step = Math.max(0, Math.min(last, wanted));
    const nodes = nodesAt(this.tables, step);
    batch(() => {
      if (this.step.value === null) {
        this.storyTab.value = 'source';
        const { length } = this.sceneOf(null).boxes;
        if (length > this.scene.value.boxes.length && length <= REPLAY_BOXES) {
          this.backward.value = null;
        }
      }
      this.step.value = step;
      this.includeAny(nodes);
      const { boxes, boxOfNode } = this.scene.value;
      const atPlace = this.finding.value?.places.some(place => place.step === step);
      const fault = atPlace ? boxes.filter(box => box.role === 'saved' || !box.nodes.length) : [];
      const shown = [...fault, ...nodes.toReversed().flatMap(id => boxOfNode.get(id) ?? [])];
      this.aim.value = { kind: 'show', keys: shown.map(box => box.key) };
    });
  }

  /** From the overview, forward starts the replay and back enters it at its end. */
  turnStep(by: 1 | -1): void {
    this.playing.value = false;
    const step = this.step.value;
    this.goToStep(step !== null ? step + by : by > 0 ? 0 : Infinity);
  }

  togglePlay(): void {
    const step = this.step.value;
    if (!this.playing.value && (step === null || step === this.report.steps.length - 1)) {
      this.goToStep(0);
    }
    this.playing.value = !this.playing.value && this.step.value !== null;
  }

  leaveReplay(): void {
    batch(() => {
      this.step.value = null;
      this.playing.value = false;
      this.storyTab.value = 'diagnosis';
      const fault = this.fault.value;
      this.backward.value = fault ? fault.backward : (this.report.opening_backward ?? null);
      this.focus();
    });
  }

  /** A reveal in the middle of a replay goes on to the step that decides the outcome. */
  conceal(concealed: boolean): void {
    const goesOn = !concealed && this.step.value !== null;
    batch(() => {
      this.concealed.value = concealed;
      this.showFinding(this.alarms[0] ?? null);
      if (!goesOn) return;
      const places = this.finding.value?.places;
      this.goToStep(places?.findLast(place => place.step !== undefined)?.step ?? Infinity);
    });
  }

  predict(prediction: Quiz['answer'] | null): void {
    batch(() => {
      this.prediction.value = prediction;
      if (prediction === null || prediction === 'fine') this.blamedLine.value = null;
    });
  }

  async jump(site: Site): Promise<void> {
    const reached = await this.host.jump?.(this.report, site);
    const { path, label } = this.report.sources[site.source];
    this.complaint.value = reached ? '' : this.tables.labels.unreachable(path ?? label);
  }

  private holdsFault(backward: number | null): boolean {
    const stale = this.finding.value?.node.id ?? null;
    const isOwn = backward === this.fault.value?.backward;
    return stale === null || isOwn || this.tables.graphOf(backward).has(stale);
  }

  private sceneOf(backward: number | null) {
    return buildScene(this.tables, {
      backward,
      open: this.open.value,
      fault: this.holdsFault(backward) ? this.fault.value : undefined,
    });
  }

  private revealNode(node: number): void {
    this.includeAny([node]);
    this.unfoldTo([node]);
    this.aim.value = { kind: 'show', keys: [String(node)] };
  }

  private unfoldTo(nodes: number[]): void {
    const needed = nodes.flatMap(id => this.tables.groupPath(this.report.nodes[id].group));
    if (needed.every(group => this.open.value.has(group))) return;
    this.open.value = new Set([...this.open.value, ...needed]);
  }

  /** Changes to a graph that holds one of these nodes, unless the present one does. */
  private includeAny(nodes: number[]): void {
    if (!nodes.length || nodes.some(id => this.scene.value.boxOfNode.has(id))) return;
    const backward = this.report.backwards.findLastIndex((_, pass) =>
      nodes.some(id => this.tables.graphOf(pass).has(id)),
    );
    this.backward.value = backward < 0 ? null : backward;
  }
}
