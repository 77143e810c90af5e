"""The evidence for one finding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradwatch.trace.differences import Difference
from gradwatch.trace.harm import Excuse, Harm
from gradwatch.trace.model import Call, IncidentKind, Node, Pass, RecordedPass, Save, Write
from gradwatch.trace.variables import FrameVariables


class Compiled(NamedTuple):
    call: Call
    is_private: bool
    """The tensor neither enters nor leaves the compiler's graph, so all its readers are known."""


@dataclass(slots=True, eq=False)
class Incident:
    """The evidence for a finding."""

    kind: IncidentKind
    node: Node | None = None
    save: Save | None = None
    writes: list[Write] = field(default_factory=list)
    backward: RecordedPass | None = None
    found_version: int | None = None
    message: str | None = None
    refused: Call | None = None
    """The forward call that PyTorch refused."""
    previous_pass: Pass | None = None
    """The last pass to run the node before this one."""
    also: list[Incident] = field(default_factory=list)
    count: int = 1
    passes: int = 1
    latest_pass: Pass | None = None
    frames: Sequence[FrameVariables] = ()
    """For an alarm, the variables on the user's stack, innermost first."""
    difference: Difference | None = None
    """For a recomputation that did not repeat its forward pass."""
    shared_by: Node | None = None
    """For an overwritten gradient: the node that gave it to two branches."""
    compiled: Compiled | None = None
    """If the compiler met this error while it traced a function."""
    harm: Harm | None = None
    excuse: Excuse | None = None
    rescued: bool = False
    """Under `--keep-going`, backward was given the values that were saved."""

    @property
    def is_note(self) -> bool:
        return self.kind is IncidentKind.LATENT or self.excuse is not None

    @property
    def gravity(self) -> tuple[bool, bool]:
        """Of the incidents on the same lines, the first of the gravest is the one to tell."""
        return not self.is_note, not self.rescued

    def copy(self) -> Incident:
        return replace(self, also=[])
