"""The lines within which an unobserved write must have happened."""

import ast

from gradwatch.diagnose.source.syntax import Syntax
from gradwatch.trace.frames import unmoved_frames
from gradwatch.trace.model import KnownBy, Write
from gradwatch.trace.sources import Site


def window(write: Write, syntax: Syntax) -> tuple[Site, Site] | None:
    """Lines of the innermost function that was running at both looks."""
    if write.known_by is not KnownBy.WINDOW:
        return None
    ends = syntax.sites.user_stack(write.call)[::-1]
    starts = syntax.sites.user_stack(write.since)[::-1] if write.since else []
    if not starts:
        return (_at_line(ends[0], 1), ends[0]) if ends else None
    if not ends:  # it was noticed as the cell ended
        last = len(starts[0].source.compiled.rstrip().split("\n"))
        return _with_loop(starts[0], _at_line(starts[0], last), syntax)
    if starts[0].source is not ends[0].source:
        return (_at_line(ends[0], 1), ends[0]) if ends[0].source.cell else (starts[-1], ends[-1])
    start, end = starts[0], ends[0]
    unmoved = unmoved_frames(write.since, write.call) if write.since else 0
    for depth, (earlier, later) in enumerate(zip(starts, ends, strict=False)):
        if not syntax.is_beside(earlier, later):
            break
        start, end = earlier, later
        if depth >= unmoved and (start.span != end.span or _loop_around(start, end, syntax)):
            break
    return _with_loop(start, end, syntax)


def _with_loop(start: Site, end: Site, syntax: Syntax) -> tuple[Site, Site]:
    """If execution may have gone round a loop between the two, the window is the loop's body."""
    loop = _loop_around(start, end, syntax) if end.span[0] <= start.span[0] else None
    if loop is None:
        return (start, end) if start.span[0] <= end.span[0] else (end, start)
    first = min(loop.body[0].lineno, end.span[0])
    return _at_line(start, first), _at_line(start, loop.body[-1].end_lineno or first)


def _loop_around(
    start: Site, end: Site, syntax: Syntax
) -> ast.For | ast.AsyncFor | ast.While | None:
    tree = syntax.tree(start.source)
    statement = tree.statement_on(start.span[0])
    loops = tree.loops(statement) if statement else []
    return next((loop for loop in loops if loop.lineno <= end.span[0]), None)


def _at_line(site: Site, line: int) -> Site:
    return Site(site.source, (line, line, 0, 0), site.function)
