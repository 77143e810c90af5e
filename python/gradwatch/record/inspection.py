"""Looking at a graph that may never have been watched."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import walk_tb
from types import CodeType, FrameType

import torch
from torch import Tensor

from gradwatch.record import failure, internals, namespaces, stacks
from gradwatch.record.backward import Run
from gradwatch.record.graph import real_nodes
from gradwatch.record.internals import RealNode
from gradwatch.record.recorder import state
from gradwatch.trace.frames import is_users_file, line_key
from gradwatch.trace.model import Call, Incident, Sight, Trouble, Write
from gradwatch.trace.recording import Recording


@dataclass(frozen=True)
class StaleSave:
    node: RealNode
    slot: str
    saved_version: int
    version: int
    writer: RealNode | None
    write_text: str | None


def stale_saves(roots: list[Tensor]) -> list[StaleSave]:
    """Every saved tensor under the roots that PyTorch would refuse."""
    with internals.no_function_modes():
        state.coasting.catch_up()
        real_roots = [root.grad_fn for root in roots if root.grad_fn is not None]
        for root in real_roots:
            state.graph.record(root, None, state.thread.spans)
        nodes = real_nodes(real_roots)
        writers = {node.call: real for node, real in nodes.items() if node.is_result}
        found = []
        for node, real in nodes.items():
            for slot, refusal in failure.refusals_of(node, real):
                if refusal.trouble is Trouble.VERSION:
                    save = state.graph.stale_save(node, real, slot, refusal)
                    write = next(hit.write for hit in save.hits if hit.bumped)
                    writer = writers.get(write.call) if write.sight is Sight.CALL else None
                    versions = refusal.expected, refusal.found
                    found.append(StaleSave(real, slot, *versions, writer, _write_text(write)))
        return found


def _write_text(write: Write) -> str | None:
    place = line_key(write.call) if write.sight is Sight.CALL else None
    return place and f"{write.op} at line {place[1]}"


def after_the_fact(error: BaseException, namespace: namespaces.Namespace) -> Recording | None:
    """Explain an autograd error from the frames in its traceback. None for any other error."""
    refusal = internals.read_error(error)
    if refusal is None or error.__traceback__ is None:
        return None
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    call = Call(next(stacks.clock), "backward", _offsets(error)[::-1], None)
    recording = Recording(after_the_fact=True, torch_version=str(torch.__version__))
    with _recording_only(recording):
        engine = next((f for f in frames[::-1] if f.f_code.co_name == internals.ENGINE[1]), None)
        if engine:
            _replay_failure(call, engine, error)
        if not recording.incidents:
            recording.add_incident(Incident(refusal.trouble, message=str(error), refused=call))
        # These frames have ended, so reading their locals keeps nothing alive any longer.
        own = [frame.f_locals for frame in frames if is_users_file(frame.f_code.co_filename)]
        namespaces.learn_names({k: v for names in (*own, namespace) for k, v in names.items()})
    return recording


def _offsets(error: BaseException) -> list[tuple[CodeType, int]]:
    entry, found = error.__traceback__, []
    while entry:
        found.append((entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    return found


def _replay_failure(call: Call, engine: FrameType, error: BaseException) -> None:
    run = Run(state, call, internals.engine_arguments_in(engine))
    try:
        state.recordings[0].add_backward(run.backward)
        run.backward.error = type(error).__name__
        for incident in failure.explain_backward(run, error):
            state.report(incident)
    finally:
        run.close()


@contextmanager
def _recording_only(recording: Recording) -> Iterator[None]:
    others, state.recordings[:] = state.recordings[:], [recording]
    try:
        with state.guarded():
            yield
    finally:
        state.recordings[:] = others
