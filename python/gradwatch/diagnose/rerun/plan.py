"""What a notebook must run again for a fix to take effect.

A cell is run again if the failing cell rests on it, and what it made is outdated by the edit or was
spoiled by the failed run. So the class's cell and the model's are, and those that load the data or
draw a plot are not.
"""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

from gradwatch.diagnose.picture.tables import Tables
from gradwatch.diagnose.rerun.dataflow import Dataflow, closure, providers_first
from gradwatch.diagnose.rerun.effects import Effects, Kind, TopStatement
from gradwatch.diagnose.rerun.reloading import Reloading, changed, is_tied_to_its_run, parse
from gradwatch.format import types as fmt
from gradwatch.trace import graphs
from gradwatch.trace.frames import all_frames
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call
from gradwatch.trace.recording import STRICT_VARIABLE
from gradwatch.trace.sources import Cell, cells
from gradwatch.wording import code, listing, say

_WRITING_MAGIC = re.compile(r"\s*%%(?:write)?file +(?:-\S+ +)?(\S+)")
_PYTHON_MAGICS = re.compile(r"\A(\s*%%(gradwatch|time|capture|prun)\b.*\n)*")


@dataclass(eq=False)
class _Ran:
    """A cell that has run, with its statements as they are once the fix is applied."""

    filename: str
    cell: Cell
    statements: list[TopStatement]
    is_edited: bool = False
    edited: set[TopStatement] = field(default_factory=set)


@dataclass(frozen=True)
class _Failure:
    cell: str
    builders: set[str | None]
    has_old_graph: bool
    """An earlier backward had run its node, so some object may be carrying that graph."""


def with_reruns(fixes: list[fmt.Fix], incident: Incident, tables: Tables) -> list[fmt.Fix]:
    """The fixes, each that has edits with its `rerun`, if the incident happened in a cell."""
    call = incident.backward.run.call if incident.backward else incident.refused
    last = _cell_of(call or (incident.writes[0].call if incident.writes else None))
    if last is None:
        return fixes
    try:
        failure = _Failure(_identity(last), _builders(incident), bool(incident.previous_pass))
        for fix in fixes:
            if fix["edits"]:
                fix["rerun"] = _steps(fix["edits"], failure, tables)
    except Exception:  # the viewer then offers a restart, which is always enough
        if os.environ.get(STRICT_VARIABLE):
            raise
    return fixes


def _builders(incident: Incident) -> set[str | None]:
    """The cells that made the failing graph and the spoiled tensor. None is an unwatched one."""
    nodes = graphs.reachable(incident.backward.roots) if incident.backward else []
    calls = [node.call for node in nodes if not node.leaf]
    memory = incident.save.memory if incident.save else None
    if memory and memory.origin and not memory.parameter:
        calls.append(memory.origin)
    one_of_each_scope = {call and (call.scope or call): call for call in calls}
    return {_identity(c) if c else None for c in map(_cell_of, one_of_each_scope.values())}


def _steps(edits: list[fmt.Edit], failure: _Failure, tables: Tables) -> list[fmt.Rerun]:
    sites, edited = tables.namer.sites, {edit["source"] for edit in edits}
    new_files, new_cells = {}, {}
    for index in edited:
        source, own = tables.sources[index], [e for e in edits if e["source"] == index]
        if "text" in source:
            new_cells[source.get("cell_id") or source["text"]] = _patched(source["text"], own)
        elif path := source.get("path"):
            new_files[path] = _patched("\n".join(sites.source(path).lines), own)
    reloading = Reloading(new_files)
    plan = _Plan(_history(new_cells), failure.cell, reloading)
    plan.renew(failure)
    steps: list[fmt.Rerun] = [
        {
            "source": tables.source(sites.source(reloading.files[module])),
            "module": module,
            "text": say(_why_reloaded(reloading, module)),
        }
        for module in reloading.modules
    ]
    for ran in plan.cells():
        steps.append({"source": tables.source(sites.source(ran.filename)), "text": plan.why(ran)})
    return steps


def _why_reloaded(reloading: Reloading, module: str) -> str:
    if not reloading.is_edited(module):
        return "rerun.importer"
    writers = filter(None, (_WRITING_MAGIC.match(cell.text) for cell in cells.values()))
    is_written = os.path.abspath(reloading.files[module]) in {
        os.path.abspath(w[1]) for w in writers
    }
    return "rerun.written" if is_written else "rerun.edited"


def _patched(text: str, edits: list[fmt.Edit]) -> str:
    lines = text.split("\n")
    for edit in sorted(edits, key=lambda edit: -edit["line"]):
        first = edit["line"] - 1
        lines[first : first + edit["old"].count("\n") + 1] = [edit["new"]]
    return "\n".join(lines)


def _identity(cell: Cell) -> str:
    return cell.cell_id or cell.text


def _cell_of(call: Call | None) -> Cell | None:
    """The cell that was running, as opposed to the one that defined the function."""
    frames = all_frames(call.frames, call.scope) if call else ()
    own = [code for code, _ in frames if code.co_filename in cells]
    top = [code for code in own if code.co_qualname == "<module>"]
    if top:
        return cells[top[-1].co_filename]
    return next(reversed(cells.values())) if own else None  # another thread's stack


def _statements(text: str) -> list[TopStatement]:
    return parse(text) or parse(_as_python(text))  # IPython is slow, and most cells are plain


@cache
def _as_python(text: str) -> str:
    from IPython.core.inputtransformer2 import TransformerManager  # a script has no cells

    try:
        return str(TransformerManager().transform_cell(_PYTHON_MAGICS.sub("", text)))
    except SyntaxError:
        return ""


def _history(edited: dict[str, str]) -> list[_Ran]:
    """Each cell's last run. One that was repeated late still goes before those that rest on it."""
    latest: dict[str, _Ran] = {}
    for filename, cell in cells.items():
        latest.pop(_identity(cell), None)
        latest[_identity(cell)] = _Ran(filename, cell, [])
    first_binders: dict[str, _Ran] = {}
    read_by_calling: dict[str, set[str]] = defaultdict(set)
    awaited: dict[_Ran, set[str]] = defaultdict(set)
    for identity, ran in latest.items():
        ran.statements = _statements(ran.cell.text)
        if identity in edited:
            _edit(ran, _statements(edited[identity]))
        for statement in ran.statements:
            reads = closure(statement.effects.reads, read_by_calling.__getitem__)
            awaited[ran] |= {name for name in reads if name not in first_binders}
            read_by_calling |= dict.fromkeys(statement.binds, statement.when_called.reads)
            for name in statement.binds:
                first_binders.setdefault(name, ran)

    def providers(ran: _Ran) -> list[_Ran]:
        return [first_binders[name] for name in sorted(awaited[ran]) if name in first_binders]

    return providers_first(latest.values(), providers)


def _edit(ran: _Ran, after: list[TopStatement]) -> None:
    # What the old text has spoiled stays spoiled.
    spoils = {name for statement in ran.statements for name in statement.effects.spoils}
    damage = TopStatement(Kind.OTHER, "", set(), Effects(spoils=spoils))
    ran.is_edited, ran.edited = True, changed(ran.statements, after)
    ran.statements = [damage, *after]


class _Plan:
    def __init__(self, history: list[_Ran], last: str, reloading: Reloading) -> None:
        self._history = history
        self._reloading = reloading
        self._last = next(ran for ran in history if _identity(ran.cell) == last)
        self._owners = {statement: ran for ran in history for statement in ran.statements}
        self._flow = Dataflow(list(self._owners))
        self._changers: dict[TopStatement, list[TopStatement]] = defaultdict(list)
        for statement, ran in self._owners.items():
            if not ran.cell.failed:  # it would only fail again
                for target in self._flow.changes(statement, reloading.files.__contains__):
                    is_redefined = (
                        self._owners[target].is_edited or target.module in reloading.modules
                    )
                    if target.kind is Kind.OTHER or is_redefined:
                        self._changers[target].append(statement)
        self._chosen = {self._last, *(ran for ran in history if ran.is_edited)}
        self._needed = closure(self._chosen, self._foundations)

    def cells(self) -> list[_Ran]:
        others = (ran for ran in self._history if ran is not self._last)
        return [*(ran for ran in others if ran in self._chosen), self._last]

    def renew(self, failure: _Failure) -> None:
        """Choose the cells that built the failing graph, and then all that this entails."""
        if None in failure.builders:
            self._choose({one for one in self._owners if self._flow.applies_an_object(one)})
        self._chosen |= {ran for ran in self._needed if _identity(ran.cell) in failure.builders}
        if failure.has_old_graph:
            self._choose(set(filter(self._builds_a_carrier, self._owners)))
        count = 0
        while count != len(self._chosen):
            count = len(self._chosen)
            self._choose(self._outdated() | self._lost())
        self._renew_optimizers(self._outdated())

    def _renew_optimizers(self, replaced: set[TopStatement]) -> None:
        """One that only later cells use would go on stepping the old model."""
        for one, ran in self._owners.items():
            if (
                one.makes_an_optimizer
                and self._flow.held_by(one) & replaced
                and not ran.cell.failed
            ):
                replaced.add(one)
                self._chosen.add(ran)

    def why(self, ran: _Ran) -> str:
        if ran is self._last:
            return say("rerun.last")
        later = [one for other in self.cells() if other is not ran for one in other.statements]
        used = {binder for one in later for binder in self._flow.uses(one)}
        own = [one for one in ran.statements if one in used]
        own = own or [one for one in ran.statements if one.makes_an_optimizer]
        changes = [
            target
            for target, changers in self._changers.items()
            if target in used and ran in map(self._owners.get, changers)
        ]
        reasons = {
            "builds": [one for one in own if one.kind is Kind.OTHER],
            "defines": [one for one in own if one in ran.edited],
            "imports": [one for one in own if one.module in self._reloading.modules],
            "changes": changes,
            "sets": own,
        }
        for key, found in reasons.items():
            if names := dict.fromkeys(name for one in found for name in sorted(one.binds)):
                return say(f"rerun.{key}", names=listing(list(map(code, names))))
        return say("rerun.edited" if ran.is_edited else "rerun.feeds")

    def _builds_a_carrier(self, statement: TopStatement) -> bool:
        is_object = statement.kind is Kind.OTHER and bool(statement.binds)
        return is_object and any(one.keeps_state for one in self._flow.runs(statement))

    def _choose(self, statements: set[TopStatement]) -> None:
        self._chosen |= {self._owners[statement] for statement in statements} & self._needed

    def _foundations(self, ran: _Ran) -> set[_Ran]:
        """The cells that made what this one uses, and those that changed it before."""
        found = set()
        for statement in ran.statements:
            for binder in self._flow.uses(statement):
                changers = self._changers.get(binder, ())
                found |= {binder, *(c for c in changers if self._flow.is_before(c, statement))}
        return {self._owners[statement] for statement in found}

    def _outdated(self) -> set[TopStatement]:
        """The statements whose work rests on old code, or on an object that is being replaced."""
        outdated: set[TopStatement] = set()
        imports = set()
        for statement, ran in self._owners.items():
            if ran in self._needed and (
                statement in ran.edited
                or self._reloading.outdates(statement)
                or (ran in self._chosen and is_tied_to_its_run(statement))
                or outdated & self._flow.runs(statement)
            ):
                outdated.add(statement)
            elif statement.module in self._reloading.modules:
                imports.add(statement)
        return outdated | imports

    def _lost(self) -> set[TopStatement]:
        """The bindings that a chosen cell would not find as it found them the first time."""
        lost = set()
        for statement in (one for ran in self._chosen for one in ran.statements):
            lost |= self._flow.spoils(statement)
            lost |= set(filter(self._is_rebound, self._flow.uses(statement)))
        return lost

    def _is_rebound(self, binder: TopStatement) -> bool:
        rivals = (one for name in binder.binds for one in self._flow.binders(name))
        return binder.kind is not Kind.IMPORT and any(
            self._flow.is_before(binder, rival) or self._owners[rival] in self._chosen
            for rival in rivals
            if rival is not binder and (rival.text != binder.text or rival.kind is Kind.OTHER)
        )
