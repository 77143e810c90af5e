"""Looking at a graph that may never have been watched."""

from dataclasses import dataclass
from traceback import walk_tb
from types import CodeType, FrameType

import torch
from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.passes import failure, stale_saves
from gradwatch.record.passes.examined import ExaminedPass
from gradwatch.record.saves import alarms, graph, names
from gradwatch.record.torch import entrances, modes, nodes
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.frames import is_users_file, line_key, traceback_entries
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, IncidentKind, KnownBy, Pass, Write
from gradwatch.trace.recording import Recording
from gradwatch.wording import say


@dataclass(frozen=True)
class StaleSave:
    node: RealNode
    slot: str
    saved_version: int
    version: int
    writer: RealNode | None
    write_text: str | None


def find_stale_saves(roots: list[Tensor]) -> list[StaleSave]:
    """Every saved tensor under the roots that PyTorch would refuse."""
    with watches.lock, modes.no_function_modes():
        real_roots = [root.grad_fn for root in roots if root.grad_fn is not None]
        graph.record(real_roots)
        reals = graph.real_nodes(real_roots)
        writers = {node.call: real for node, real in reals.items() if node.is_result}
        found = []
        for node, real in reals.items():
            for slot, refusal in stale_saves.refusals_of(node, real):
                if refusal.kind is IncidentKind.VERSION:
                    save = stale_saves.refused_save(node, real, slot, refusal).save
                    write = next(hit.write for hit in save.hits if hit.bumped)
                    writer = writers.get(write.call) if write.known_by is KnownBy.CALL else None
                    versions = refusal.expected, refusal.found
                    found.append(StaleSave(real, slot, *versions, writer, _write_text(write)))
        return found


def _write_text(write: Write) -> str | None:
    place = line_key(write.call) if write.known_by is KnownBy.CALL else None
    return place and say("drawing.write_at", op=write.op, line=place[1])


def after_the_fact(error: BaseException, namespace: names.Namespace) -> Recording | None:
    """Explain an autograd error from the frames in its traceback. None for any other error."""
    refusal = nodes.read_error(error)
    if refusal is None or error.__traceback__ is None:
        return None
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    call = Call(next(watches.clock), "backward", tuple(_offsets(error)[::-1]), None)
    recording = Recording(after_the_fact=True, torch_version=str(torch.__version__))
    others = watches.own()
    watches.report_to((recording,))
    try:
        engine = next((f for f in frames[::-1] if f.f_code.co_name == entrances.ENGINE[1]), None)
        if engine:
            watches.safely(_replay_failure, recording, call, engine, error)
        if not recording.incidents:
            recording.add_incident(Incident(refusal.kind, message=str(error), refused=call))
        # These frames have ended, so reading their locals keeps nothing alive any longer.
        own = [frame.f_locals for frame in frames if is_users_file(frame.f_code.co_filename)]
        merged = {name: value for scope in (*own, namespace) for name, value in scope.items()}
        watches.safely(lambda: names.learn(names.variables_in(merged)))
    finally:
        watches.report_to(others)
    return recording


def _offsets(error: BaseException) -> list[tuple[CodeType, int]]:
    return [(one.tb_frame.f_code, one.tb_lasti) for one in traceback_entries(error.__traceback__)]


def _replay_failure(
    recording: Recording, call: Call, engine: FrameType, error: BaseException
) -> None:
    arguments = entrances.engine_arguments_in(engine)
    run = Pass(call, bool(arguments["keep_graph"]), arguments["create_graph"])
    roots = [real for real in map(ExaminedPass.node_of, arguments["outputs"]) if real is not None]
    examined = ExaminedPass(run, roots, arguments, [])
    examined.unfollowed.make_live()
    examined.backward.error = type(error).__name__
    recording.add_backward(examined.backward)
    for incident in failure.explain(examined, error, None):
        alarms.report(incident)
