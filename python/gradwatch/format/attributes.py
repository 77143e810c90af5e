"""The types of a finding's attributes.

Generated from python/gradwatch/format/types.py by scripts/generate_format.py.
"""

from __future__ import annotations

from typing import Literal

from gradwatch.format.fields import Fields


class Finding(Fields):
    __slots__ = ()
    gradient_error: float  # may be absent
    latest_gradient_error: float  # may be absent
    weights: list[str]  # may be absent
    rescued: bool  # may be absent
    excuse: Literal["rounding", "tolerated", "ignored"]  # may be absent
    effect: list[str]  # may be absent
    kind: Literal["error", "silent", "related", "latent", "unreached", "nan"]
    quiet: bool  # may be absent
    stopped: bool  # may be absent
    kind_label: str
    cause: str
    count: int
    headline: str
    summary: str
    message: str  # may be absent
    places: list[Place]
    node: FindingNode
    saved: FindingSave
    writes: list[FindingWrite]
    backward: FindingBackward
    tensor: int | None
    also: list[AlsoStale]
    mended_too: list[MendedToo]  # may be absent
    leaves: list[int]  # may be absent
    captions: Captions
    explanation: list[str]
    alias_chain: list[AliasLink]
    innocent: list[str]
    warnings: list[FalseRemedy]
    fixes: list[Fix]
    drawing: Drawing  # may be absent


class Place(Fields):
    __slots__ = ()
    number: Literal[1, 2, 3]
    role: Literal["saved", "write", "backward"]
    title: str
    text: str
    site: Site | None
    library: LibraryLine  # may be absent
    callers: list[Site]  # may be absent
    between: list[Site]  # may be absent
    stack: int  # may be absent
    step: int  # may be absent
    quotes: list[Quote]  # may be absent


class FindingNode(Fields):
    __slots__ = ()
    name: str
    id: int | None


class FindingSave(Fields):
    __slots__ = ()
    site: Site | None
    version: int | None
    slot: str  # may be absent
    values: str  # may be absent
    found_values: str  # may be absent


class FindingWrite(Fields):
    __slots__ = ()
    op: str
    label: str
    site: Site | None
    between: list[Site] | None
    before: int | None
    after: int | None
    node: int | None


class FindingBackward(Fields):
    __slots__ = ()
    site: Site | None
    id: int | None


class AlsoStale(Fields):
    __slots__ = ()
    node: int
    tensor: int


class MendedToo(Fields):
    __slots__ = ()
    saved: Site | None
    write: Site | None


class Captions(Fields):
    __slots__ = ()
    node: str
    writer: str
    writer_detail: str
    tensor: str
    saves: str
    writes: str


class AliasLink(Fields):
    __slots__ = ()
    text: str
    site: Site | None


class FalseRemedy(Fields):
    __slots__ = ()
    remedy: str
    why: str


class Fix(Fields):
    __slots__ = ()
    title: str
    effect: str
    keeps_result: bool
    edits: list[Edit]
    sketch: str  # may be absent
    rerun: list[Rerun]  # may be absent
    diff: list[Diff]  # may be absent


class Drawing(Fields):
    __slots__ = ()
    backward: int | None
    open: list[int]
    nodes: list[MarkedNode]
    tensor: TensorBox  # may be absent
    writer: WriterBox  # may be absent
    arrows: list[FaultArrow]


class Site(Fields):
    __slots__ = ()
    line: int
    code: str
    source: int
    function: str  # may be absent
    span: list[int]  # may be absent
    library: bool  # may be absent


class LibraryLine(Fields):
    __slots__ = ()
    site: Site
    package: str
    module: str  # may be absent


class Quote(Fields):
    __slots__ = ()
    role: Literal["site", "window", "library", "caller", "again", "unlisted"]
    site: Site
    remark: str  # may be absent


class Edit(Fields):
    __slots__ = ()
    source: int
    line: int
    old: str
    new: str


class Rerun(Fields):
    __slots__ = ()
    source: int
    module: str  # may be absent
    text: str


class Diff(Fields):
    __slots__ = ()
    source: int
    lines: list[DiffLine]


class MarkedNode(Fields):
    __slots__ = ()
    node: int
    role: Literal["saved", "write", "later-write"]
    note: str  # may be absent


class TensorBox(Fields):
    __slots__ = ()
    id: int
    title: str
    note: str


class WriterBox(Fields):
    __slots__ = ()
    id: int  # may be absent
    title: str
    note: str


class FaultArrow(Fields):
    __slots__ = ()
    kind: Literal["saves", "writes"]
    start: int | Literal["writer"]
    end: int | Literal["tensor"]
    label: str


class DiffLine(Fields):
    __slots__ = ()
    change: Literal["kept", "removed", "added", "gap"]
    text: str
    line: int  # may be absent
