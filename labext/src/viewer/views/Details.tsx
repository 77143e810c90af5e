import type { Labels } from '../labels';
import type { Selection } from '../model/selection';
import type { Write } from '../report';
import { useLabels, useViewer } from './context';
import { Row } from './DetailRow';
import { IconButton, Location, Sentence } from './parts';
import { sameSaveKey, Values } from './Values';

/** All that the report knows of the selected thing. */
export function Details({ selection: { kind, id } }: { selection: Selection }) {
  const labels = useLabels();
  const state = useViewer();
  const { report } = state;
  const [title, Rows] = {
    node: () => [report.nodes[id].name, NodeRows] as const,
    tensor: () => [report.tensors[id].name, TensorRows] as const,
    operation: () => [report.operations[id].label, OperationRows] as const,
    site: () => [report.sites[id].code.trim(), LineRows] as const,
  }[kind]();
  return (
    <aside class="gw-details" aria-label={labels.details}>
      <header>
        <strong>{title}</strong>
        <span class="gw-muted">{labels.kinds[kind]}</span>
        <IconButton icon="close" label={labels.close} onClick={() => state.select(null)} />
      </header>
      <dl>
        <Rows key={id} id={id} />
      </dl>
    </aside>
  );
}

const typeText = (dtype: string | undefined, shape: number[] | undefined) =>
  [dtype, shape && `[${shape.join(', ')}]`].filter(Boolean).join(' ');

/** Finds, in a list of writes or of nodes, the one that the finding on show is about. */
function useBlame() {
  const finding = useViewer().finding.value;
  const step = finding?.places.find(place => place.role === 'write')?.step;
  const found = (index: number) => (index < 0 ? undefined : index);
  return {
    write: (writes: Write[]) =>
      found(writes.findIndex(write => write.step === step && write.tensor === finding?.tensor)),
    node: (nodes: number[]) => found(nodes.findIndex(node => node === finding?.node.id)),
  };
}

function NodeRows({ id }: { id: number }) {
  const labels = useLabels();
  const { report, tables } = useViewer();
  const node = report.nodes[id];
  const result = [node.label, typeText(node.dtype, node.shape)].filter(Boolean).join(' · ');
  const saves = [...Map.groupBy(node.saved ?? [], sameSaveKey).values()].map(slots => {
    const saved = { ...slots[0], slot: slots.map(one => one.slot).join(', ') };
    const { name, dtype, shape } = report.tensors[saved.tensor];
    const stale = saved.stale_at !== undefined;
    const wasRead = saved.read_at?.some(step => step >= (saved.stale_at ?? 0));
    return (
      <>
        <Link kind="tensor" id={saved.tensor} /> {labels.savedAt(saved)}{' '}
        <span class="gw-muted">
          {typeText(dtype, saved.shape ?? shape)}
          {saved.shape && labels.viewOf({ name, shape: typeText(undefined, shape) })}
        </span>{' '}
        {stale && <strong class="gw-stale">{labels.stale}</strong>}
        <Values
          values={saved.values}
          found_values={stale ? saved.found_values : undefined}
          foundCaption={wasRead ? undefined : labels.changedValues}
        />
      </>
    );
  });
  return (
    <>
      <Row name={labels.result} items={[result]} />
      <Row name={labels.saves} items={[...saves, node.saves_unseen && labels.savesUnseen]} />
      <Row
        name={labels.writes}
        items={report.writes
          .filter(write => write.node === id)
          .map(write => writtenTensor(write, labels))}
      />
      <Row name={labels.leaves} items={[tables.leavesOf(id).join(', ')]} />
      <Row name={labels.module} items={[node.module]} />
      <Stack {...node} />
    </>
  );
}

function TensorRows({ id }: { id: number }) {
  const labels = useLabels();
  const { report, tables } = useViewer();
  const tensor = report.tensors[id];
  const blame = useBlame();
  const location = (site: number | undefined) =>
    site !== undefined && <Location site={report.sites[site]} />;
  const versions = tables.writesTo[id].map(write => (
    <>
      {labels.versionChange(write.before, write.after)}{' '}
      <Link kind="operation" id={write.operation} />{' '}
      {location(report.operations[write.operation].site)}
    </>
  ));
  const savers = tables.savesOf[id].map(({ node, saved }) => (
    <>
      <Link kind="node" id={node} /> {labels.savedAt(saved)} {location(report.nodes[node].site)}
    </>
  ));
  const aliases = (tensor.aliases ?? []).map(({ name, op, site }) => (
    <>
      <code>{name}</code> <span class="gw-muted">{op}</span> {location(site)}
    </>
  ));
  return (
    <>
      <Row
        name={labels.type}
        items={[`${typeText(tensor.dtype, tensor.shape)} · ${tensor.device}`]}
      />
      <Row name={labels.module} items={[tensor.within]} />
      <Row
        name={labels.versions}
        items={versions.length ? versions : [labels.neverWritten(tensor.version)]}
        blamed={blame.write(tables.writesTo[id])}
      />
      <Row
        name={labels.savedBy}
        items={savers}
        blamed={blame.node(tables.savesOf[id].map(save => save.node))}
      />
      <Row name={labels.aliases} items={aliases} />
    </>
  );
}

function OperationRows({ id }: { id: number }) {
  const labels = useLabels();
  const { report, tables, concealed } = useViewer();
  const operation = report.operations[id];
  const blame = useBlame();
  const verdict = (
    <>
      {labels.labelled(labels.verdicts[operation.harmless ? 'harmless' : 'harmful'])}
      <Sentence text={operation.verdict} />
    </>
  );
  const runs = labels.runs(operation);
  return (
    <>
      <Row name={labels.columns.operation} items={[`${operation.op} ${runs}`]} />
      <Row name={labels.columns.verdict} items={[!concealed.value && verdict]} />
      <Row
        name={labels.writes}
        items={operation.tensors ?? tables.writesBy[id].map(write => writtenTensor(write, labels))}
        blamed={blame.write(tables.writesBy[id])}
      />
      <Stack {...operation} />
    </>
  );
}

function LineRows({ id }: { id: number }) {
  const labels = useLabels();
  const { report, highlight } = useViewer();
  const { nodes, operations } = highlight.value;
  const blame = useBlame();
  return (
    <>
      <Row name={labels.columns.where} items={[<Location site={report.sites[id]} />]} />
      <Row
        name={labels.nodes}
        blamed={blame.node([...nodes])}
        items={[...nodes].map(node => (
          <Link kind="node" id={node} />
        ))}
      />
      <Row
        name={labels.writes}
        items={[...operations].map(write => (
          <Link kind="operation" id={write} />
        ))}
      />
    </>
  );
}

const writtenTensor = (write: Write, labels: Labels) => (
  <>
    <Link kind="tensor" id={write.tensor} /> {labels.versionChange(write.before, write.after)}
  </>
);

function Stack({ stack, site }: { stack?: number; site?: number }) {
  const labels = useLabels();
  const { report } = useViewer();
  const ids = stack !== undefined ? report.stacks[stack] : site !== undefined ? [site] : [];
  const frames = ids.map(id => {
    const frame = report.sites[id];
    return (
      <div class={frame.library ? 'gw-muted' : undefined}>
        <Location site={frame} />{' '}
        {frame.function && <span class="gw-muted">{labels.within(frame.function)}</span>}
        <div class="gw-stack-frame" title={frame.code.trim()}>
          <code>{frame.code.trim()}</code>
        </div>
      </div>
    );
  });
  return <Row name={labels.stack} items={frames} limit={Infinity} />;
}

function Link({ kind, id }: { kind: 'node' | 'tensor' | 'operation'; id: number }) {
  const state = useViewer();
  const { nodes, tensors, operations } = state.report;
  return (
    <button class="gw-link" onClick={() => state.select({ kind, id })}>
      {kind === 'operation' ? operations[id].label : (kind === 'node' ? nodes : tensors)[id].name}
    </button>
  );
}
