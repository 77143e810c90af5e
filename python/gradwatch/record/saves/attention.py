"""When the recorder looks more closely than it has to.

Nothing here decides whether a bug is found. Looking early gives a picture of a graph that is
dropped unused, and a narrower place for a write that no call shows.
"""

from collections.abc import Hashable

from gradwatch.record import watches
from gradwatch.record.calls import log, threads
from gradwatch.record.calls.entries import Entry
from gradwatch.record.saves import graph, live, polling
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.silent import line_tracer
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace import graphs
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import Call, KnownBy, Node
from gradwatch.trace.recording import Recording

NODES_BEFORE_A_PASS = 100
NODES_IN_ALL = 200
"""So every pass of a short loop on a toy model is recorded."""
WEIGHTS_OF_A_TOY = 24
"""A module with more gets neither of those: its first pass is pictured, and that is all."""
PICTURE_EVERY = 64
"""One pass in so many from each line is recorded, so that a healthy loop's picture is recent."""
TRACED_PASSES = 12
"""For how long lines are traced after a new line saved NumPy's memory, or a change was missed."""

COUNTERS_TO_POLL = 1000
"""Between a watch's first calls, for windows one call wide."""
COUNTERS_PER_CALL = 16
"""The newest, so that the graphs which earlier cells keep alive cost nothing."""
BYTES_TO_POLL = 1 << 23
BYTES_PER_CALL = 1 << 12
"""What each call adds to those, for the fingerprints of NumPy's memory."""

is_eager = False
"""Each call's nodes are recorded as soon as they are made."""
passes_to_trace = _counters_to_poll = _bytes_to_poll = 0
_exposing_calls: dict[Hashable, Call] = {}


def begin_watch() -> None:
    global passes_to_trace, _counters_to_poll, _bytes_to_poll
    _counters_to_poll, _bytes_to_poll = COUNTERS_TO_POLL, BYTES_TO_POLL
    passes_to_trace = TRACED_PASSES
    _exposing_calls.clear()
    threads.look_for_company()
    tracer.budget = line_tracer.BUDGET
    live.expose_all(watches.options.deep or threads.are_some_unwatched())
    review()


def review() -> None:
    global is_eager
    is_wanted = live.all_are_exposed or watches.options.values
    for recording in watches.running:
        is_wanted |= not recording.passes and _is_toy(recording, NODES_BEFORE_A_PASS)
    is_eager = is_wanted


def _is_toy(recording: Recording, most_nodes: int) -> bool:
    return recording.nodes_recorded < most_nodes and not recording.has_large_model


def draw(entry: Entry, roots: list[RealNode]) -> list[Node]:
    """Record a call's nodes at once, and return those that saved something."""
    log.here.log.keep_findable(entry)
    made, scope = graph.record(roots), entry.call.scope
    for recording in () if entry.call.in_backward else watches.audience():
        recording.loose_nodes.extend(made)
        if scope and scope.module.root.weights > WEIGHTS_OF_A_TOY:
            recording.has_large_model = True
    review()
    return [node for node in graphs.made_by(entry.call, made) if node.saves]


def is_poll_due() -> bool:
    """Between a watch's first calls, and between later ones where the lines cannot be traced."""
    if is_eager:
        return bool(live.exposed or (live.counted and _counters_to_poll > 0))
    return passes_to_trace > 0 and not tracer.is_on


def poll(call: Call) -> list[LiveSave]:
    """Look for unseen writes between two calls, as far as the credit goes."""
    global _counters_to_poll, _bytes_to_poll
    found = []
    if is_eager and _counters_to_poll > 0 and live.counted:
        saves = live.counted.newest(COUNTERS_PER_CALL)
        _counters_to_poll -= len(saves)
        found += polling.counters(call, saves)
    _bytes_to_poll += BYTES_PER_CALL
    if live.exposed and _bytes_to_poll > 0:
        saves = live.exposed.newest(polling.MOST_POLLED)
        _bytes_to_poll -= polling.cost_of_comparing(saves)
        found += polling.values(call, saves)
    return found


def after_pass() -> None:
    global passes_to_trace
    passes_to_trace -= 1
    if live.all_are_exposed:
        live.expose_all(watches.options.deep or threads.are_some_unwatched())
    if is_eager:
        review()
    if live.exposed:
        trace_lines()


def wants_picture(site: Hashable) -> bool:
    for recording in watches.audience():
        latest = recording.backwards.get(site)
        is_due = latest is None or latest.skipped_since >= PICTURE_EVERY - 1
        if is_due or _is_toy(recording, NODES_IN_ALL):
            return True
    return is_eager


def examines_pictures() -> bool:
    """Another thread cannot search a graph while its pass runs, so that is done beforehand."""
    return is_eager or threads.has_company


def trace_lines(exposing: Call | None = None) -> None:
    if (
        exposing
        and tracer.budget > 0
        and (site := instruction_key(exposing)) not in _exposing_calls
    ):
        _exposing_calls[site] = exposing
        trace_for_longer()
    if passes_to_trace > 0 and not log.here.log.compiled:  # or the tracer would be compiled too
        tracer.start()


def trace_for_longer() -> None:
    global passes_to_trace
    passes_to_trace = TRACED_PASSES


def _look_at_line(line: Call) -> int:
    saves = live.exposed.newest(polling.MOST_POLLED)
    if changed := [one for one in saves if one.has_changed()]:
        is_alone = not (threads.has_company or threads.others_at_work())
        polling.values(line, changed, KnownBy.LINE if is_alone else KnownBy.WINDOW)
    for one in saves:
        one.compared_at = line
    return polling.cost_of_comparing(saves)


tracer = line_tracer.LineTracer(_look_at_line)
