"""The report format, defined once.

`python scripts/generate_format.py` writes the JSON Schema, the viewer's TypeScript and the
attributes of `Finding` from these types, with their docstrings.

Tables refer to each other by index. A field that is not required is left out when it is empty or
false. A field that is added must not be required, since saved reports lack it.
"""

from typing import Annotated, Any, Final, Literal, NotRequired

from annotated_types import Ge, Len
from typing_extensions import TypeAliasType, TypedDict

from gradwatch.format.indexes import IndexInto

SCHEMA_VERSION: Final = 1
PACKED_VERSION: Final = 2
"""The same report as it is stored when it is large: see packing.py."""
MIME_TYPE = "application/vnd.gradwatch+json"


def present(**fields: object) -> dict[Any, Any]:
    """Those of some optional fields that have something to say, to unpack into their object."""
    return {name: value for name, value in fields.items() if value or type(value) is int}


_PAIR = Len(2, 2)
SourceId = Annotated[int, IndexInto("sources")]
SiteId = Annotated[int, IndexInto("sites")]
StackId = Annotated[int, IndexInto("stacks")]
NodeId = Annotated[int, IndexInto("nodes")]
GroupId = Annotated[int, IndexInto("groups")]
TensorId = Annotated[int, IndexInto("tensors")]
OperationId = Annotated[int, IndexInto("operations")]
BackwardId = Annotated[int, IndexInto("backwards")]
StepId = Annotated[int, IndexInto("steps")]

Prose = TypeAliasType("Prose", str)
"""A sentence with CommonMark code spans and no other markup."""
Status = Literal["error", "silent", "related", "nan", "stopped", "incomplete", "clean"]
FindingKind = Literal["error", "silent", "related", "latent", "unreached", "nan"]
GroupKind = Literal["module", "repeat", "run"]
Phase = Literal["forward", "write", "backward"]
PlaceNumber = Literal[1, 2, 3]
PlaceRole = Literal["saved", "write", "backward"]
QuoteRole = Literal["site", "window", "library", "caller", "again", "unlisted"]
Prediction = Literal["fine", "error", "silent"]
Change = Literal["kept", "removed", "added", "gap"]


# The source code


class Source(TypedDict):
    """A notebook cell or a file."""

    kind: Literal["cell", "file"]
    label: str
    """`In [3]`, or a short path."""
    path: NotRequired[str]
    """Files only: absolute."""
    length: NotRequired[int]
    """Files only: the number of the last line that was not blank when it ran."""
    cell_id: NotRequired[str]
    text: NotRequired[str]
    """Cells only: the whole text as the editor showed it when it ran."""


class Site(TypedDict):
    """A line of source."""

    line: int
    """As the editor numbers it, from 1."""
    code: str
    """That line's text, with its indentation."""
    source: SourceId
    function: NotRequired[str]
    span: NotRequired[Annotated[list[Annotated[int, Ge(0)]], _PAIR]]
    """The expression within `code`: start and end, counted in code points."""
    library: NotRequired[bool]
    """Installed code, not the user's own."""


Window = Annotated[list[Site], _PAIR]


# The graph


class ValuesAfter(TypedDict):
    """A saved tensor's values once a step has written to it."""

    step: StepId
    values: str


class Saved(TypedDict):
    """A tensor that a node keeps for backward."""

    slot: str
    """PyTorch's name for it within the node: `result`, `weight`."""
    tensor: TensorId
    version: int
    shape: NotRequired[list[int]]
    """Its own shape, where it is a view and its tensor's is another."""
    stale_at: NotRequired[StepId]
    """The step whose write made it stale."""
    read_at: NotRequired[list[StepId]]
    """The steps at which a backward pass asked for it."""
    values: NotRequired[str]
    """With `--values`: the tensor as saved, printed."""
    found_values: NotRequired[str]
    """With `--values`: the tensor as it was found later, if that differs."""
    changes: NotRequired[list[ValuesAfter]]
    """With `--values`: what its first writes made of it."""


class GraphNode(TypedDict):
    """An autograd node."""

    name: str
    """`ReluBackward0`"""
    op: str
    """The forward name: `relu`."""
    step: StepId
    """The step that made it."""
    inputs: NotRequired[list[NodeId]]
    """The nodes that made its inputs."""
    cut_inputs: NotRequired[int]
    """How many more inputs were left out of a large report."""
    label: NotRequired[str]
    """The user's name for its result, or for the leaf."""
    leaf: NotRequired[bool]
    """An `AccumulateGrad` node."""
    site: NotRequired[SiteId]
    stack: NotRequired[StackId]
    group: NotRequired[GroupId]
    """The innermost group that holds it."""
    module: NotRequired[str]
    """The module call that made it: `net.2`. A module of one node has no group."""
    shape: NotRequired[list[int]]
    dtype: NotRequired[str]
    saved: NotRequired[list[Saved]]
    saves_unseen: NotRequired[bool]
    """It may have saved tensors, but they were freed first, or it was drawn only for a cut."""
    note: NotRequired[str]
    """What its box says under its name."""
    folded: NotRequired[bool]
    """A leaf that gets no box, since the ops that use it name it."""
    stale: NotRequired[bool]
    """A finding that is not quiet is about it."""


class Group(TypedDict):
    """Nodes that fold into one box."""

    kind: GroupKind
    """`module`: one call of a module. `repeat`: like blocks or turns. `run`: adjacent nodes."""
    label: str
    """`net.1`"""
    detail: str
    """`Block · 3 nodes`, `12 × Block · 480 nodes`"""
    parent: NotRequired[GroupId]
    open: NotRequired[bool]
    """Unfolded when no finding is on show."""
    title: NotRequired[str]
    """A shorter label, for inside its parent's frame."""
    left_out: NotRequired[int]
    """How many of its nodes were left out of a large report. `detail` says so too."""


# The version history and the replay


class Alias(TypedDict):
    """Another name for some of a tensor's memory."""

    name: str
    op: str
    site: NotRequired[SiteId]


class Tensor(TypedDict):
    """A block of memory with every alias of it: one lane of the version history."""

    name: str
    """Plain text: `known`, `judge.2.weight`, `result of relu`."""
    within: NotRequired[str]
    """The module call that made it: `net.1`."""
    shape: list[int]
    dtype: str
    device: str
    version: int
    """The last version seen."""
    aliases: NotRequired[list[Alias]]


class Write(TypedDict):
    """One write to one tensor. Equal versions mean that it went past the counter."""

    tensor: TensorId
    operation: OperationId
    step: StepId
    before: int
    after: int
    node: NotRequired[NodeId]
    """The node that the write added to the graph."""


class Operation(TypedDict):
    """One in-place operation in the source, with every time that it ran to the same effect."""

    label: str
    """As the user would name it: `opt.step()`, `add_`."""
    op: str
    """PyTorch's name for what wrote: `addcdiv_`."""
    site: NotRequired[SiteId]
    stack: NotRequired[StackId]
    count: int
    """The true number of runs; `writes` keeps only the recent ones."""
    inner: NotRequired[bool]
    """It calls a library, and `count` is that of the in-place calls which the library made."""
    tensors: NotRequired[list[str]]
    """The names of what its last run wrote to, where `writes` has none of its own."""
    unseen: NotRequired[bool]
    """No call of its own was seen: it was noticed because a saved tensor had changed."""
    harmless: bool
    verdict: Prose
    """`nothing had saved it`"""


class Backward(TypedDict):
    """The backward passes that started from one line."""

    label: str
    """`loss.backward()`"""
    site: NotRequired[SiteId]
    stack: NotRequired[StackId]
    count: int
    """How many there were. An earlier pass that is kept for its finding counts up to itself."""
    number: NotRequired[int]
    """Which of them this is, if the last ones were only counted."""
    roots: list[NodeId]
    """Its graph is all that these reach through `inputs`."""
    failed_at: NotRequired[NodeId]
    """The node that raised."""


class Step(TypedDict):
    """One beat of the replay: a source line going forward, a write, or part of a backward pass."""

    phase: Phase
    text: Prose
    neutral_text: NotRequired[Prose]
    """The text without the diagnosis, where `text` gives it away."""
    site: NotRequired[SiteId]
    backward: NotRequired[BackwardId]
    visits: NotRequired[list[NodeId]]
    """The nodes that backward runs in this step."""
    fails: NotRequired[bool]
    """Backward stops here, at the last of `visits`."""


# How a finding is shown


class Quote(TypedDict):
    """A line to show under a place. A very long one is cut around its expression."""

    role: QuoteRole
    """`again` is a line that wrote later. `unlisted` is one of those that is only counted."""
    site: Site
    remark: NotRequired[str]


class DiffLine(TypedDict):
    """A line of a diff, less the indentation that all share. A `gap` stands for unchanged lines."""

    change: Change
    text: str
    line: NotRequired[int]
    """Its number in the source as it ran, or that of the line which it replaces."""


class Diff(TypedDict):
    """What a fix changes in one cell or file."""

    source: SourceId
    lines: list[DiffLine]


class MarkedNode(TypedDict):
    """A node that has a part in the fault."""

    node: NodeId
    role: Literal["saved", "write", "later-write"]
    note: NotRequired[str]
    """In place of its own."""


class TensorBox(TypedDict):
    """The overwritten tensor."""

    id: TensorId
    title: str
    note: str


class WriterBox(TypedDict):
    """A write that has no node of its own."""

    id: NotRequired[OperationId]
    title: str
    note: str


class FaultArrow(TypedDict):
    """An arrow between a marked node, the tensor's box or the writer's."""

    kind: Literal["saves", "writes"]
    start: NodeId | Literal["writer"]
    end: NodeId | Literal["tensor"]
    label: str


class Drawing(TypedDict):
    """What a finding adds to the graph."""

    backward: BackwardId | None
    """The pass whose graph to draw. With none, all nodes are drawn."""
    open: list[GroupId]
    """The groups to unfold."""
    nodes: list[MarkedNode]
    tensor: NotRequired[TensorBox]
    writer: NotRequired[WriterBox]
    arrows: list[FaultArrow]


# A finding


class LibraryLine(TypedDict):
    """The line of an installed package, other than PyTorch, at which a place's call was made."""

    site: Site
    package: str
    """As it is imported: `transformers`."""
    module: NotRequired[str]
    """The module call that it ran in: `model.layers.0.mlp`."""


class Place(TypedDict):
    """One of the numbered places in a finding's story."""

    number: PlaceNumber
    """Its position in the story, from 1."""
    role: PlaceRole
    """`saved` is blue, `write` is red and `backward` is purple, everywhere."""
    title: str
    """`Saved`, shown in bold before `text`."""
    text: Prose
    """`at version 0`"""
    site: Site | None
    library: NotRequired[LibraryLine]
    """`site` is then the user's line that led there, or this line if none did."""
    callers: NotRequired[list[Site]]
    """Innermost first, from the caller of the site's function out to where the places meet."""
    between: NotRequired[Window]
    """For a write that was not observed: the first and last line of its window."""
    stack: NotRequired[StackId]
    step: NotRequired[StepId]
    quotes: NotRequired[list[Quote]]


class FindingNode(TypedDict):
    """The node that saved the tensor."""

    name: str
    id: NodeId | None
    """Null when no node is involved, as for an in-place op on a leaf."""


class FindingSave(TypedDict):
    """Where the tensor was saved, and as what."""

    site: Site | None
    version: int | None
    slot: NotRequired[str]
    values: NotRequired[str]
    found_values: NotRequired[str]


class FindingWrite(TypedDict):
    """A write after the save. One that was not observed has a window in place of a site."""

    op: str
    label: str
    site: Site | None
    between: Window | None
    before: int | None
    after: int | None
    node: NodeId | None
    """Null for a writer outside the graph."""


class FindingBackward(TypedDict):
    """The backward pass that needed the tensor."""

    site: Site | None
    id: BackwardId | None


class AlsoStale(TypedDict):
    """Another stale node and tensor that the same lines account for."""

    node: NodeId
    tensor: TensorId


class Captions(TypedDict):
    """The words on the fault's part of the graph."""

    node: str
    writer: str
    writer_detail: str
    tensor: str
    saves: str
    writes: str


class AliasLink(TypedDict):
    """One step by which two tensors come to share memory."""

    text: Prose
    site: Site | None


class FalseRemedy(TypedDict):
    """A popular remedy, and why it fails here."""

    remedy: Prose
    why: Prose


class Edit(TypedDict):
    """Replaces whole lines. Neither text has a final newline."""

    source: SourceId
    line: int
    """Where `old` starts, in the source as it ran."""
    old: str
    new: str
    """Empty if the lines are deleted."""


class Rerun(TypedDict):
    """A cell to run again after a fix's edits, or a module to reload."""

    source: SourceId
    module: NotRequired[str]
    """Files only: its name in `sys.modules`."""
    text: Prose
    """Why, to follow its name: `which builds net anew`."""


class Fix(TypedDict):
    """A remedy, with edits where the change is mechanical."""

    title: Prose
    effect: Prose
    """What it does to the result."""
    keeps_result: bool
    edits: list[Edit]
    """They don't overlap, and may be in several sources."""
    sketch: NotRequired[str]
    """Code that illustrates a fix which has no edits."""
    rerun: NotRequired[list[Rerun]]
    """In a notebook: what makes the edits take effect, in order. The finding's cell is last."""
    diff: NotRequired[list[Diff]]


class MendedToo(TypedDict):
    """Another pair of saving and writing lines that needs the same fix."""

    saved: Site | None
    write: Site | None


class Effects(TypedDict):
    """What a finding did to the gradients."""

    gradient_error: NotRequired[float]
    """‖got - right‖ / ‖right‖ of the gradient that its node passes on: the worst, if several."""
    latest_gradient_error: NotRequired[float]
    """The same for the latest backward pass in which it was measured."""
    weights: NotRequired[list[str]]
    """The leaves that the wrong gradient flows to, nearest first, up to 50."""
    rescued: NotRequired[bool]
    """`--keep-going` gave backward the values that were saved."""
    excuse: NotRequired[Literal["rounding", "tolerated", "ignored"]]
    """Why a wrong gradient is only a note."""
    effect: NotRequired[list[Prose]]
    """All that in words, to show under the headline."""


class Finding(Effects):
    """A stale tensor, or a neighbouring autograd error."""

    kind: FindingKind
    quiet: NotRequired[bool]
    """A note to keep folded away. All other findings are shown in full."""
    stopped: NotRequired[bool]
    """`--break` raised at its write."""
    kind_label: str
    """The word for its kind: `Error`, `Silent wrong gradient`, `Next error`."""
    cause: str
    """The key of its section in docs/causes.md."""
    count: int
    """How many findings with the same lines, or the same fix, it stands for."""
    headline: Prose
    summary: Prose
    """What follows `kind_label` under the headline."""
    message: NotRequired[str]
    """PyTorch's own message."""
    places: list[Place]
    """In the order to show. A related error may have fewer than three."""
    node: FindingNode
    saved: FindingSave
    writes: list[FindingWrite]
    backward: FindingBackward
    tensor: TensorId | None
    also: list[AlsoStale]
    mended_too: NotRequired[list[MendedToo]]
    leaves: NotRequired[list[NodeId]]
    """The tensors whose gradient is lost or not finite, nearest to the cause first."""
    captions: Captions
    explanation: list[Prose]
    alias_chain: list[AliasLink]
    """How the written tensor comes to share memory with the saved one, base first."""
    innocent: list[Prose]
    """What looks guilty and is not."""
    warnings: list[FalseRemedy]
    fixes: list[Fix]
    """Best first."""
    drawing: NotRequired[Drawing]


# A quiz


class Feedback(TypedDict):
    """For each prediction, why it is right or wrong."""

    fine: Prose
    error: Prose
    silent: Prose


class QuizLine(TypedDict):
    """A line that a student can blame."""

    site: Site
    guilty: bool
    why: Prose


class CellOutput(TypedDict):
    """Something that the cell printed, displayed or raised."""

    text: str
    traceback: NotRequired[str]
    """Errors only."""
    png: NotRequired[str]
    """A picture, in base 64."""


class Quiz(TypedDict):
    """What is told once the outcome is revealed."""

    answer: Prediction
    feedback: Feedback
    lines: list[QuizLine]
    outputs: list[CellOutput]


# The whole


class Versions(TypedDict):
    """What made the report."""

    gradwatch: str
    torch: str
    python: str


class Verdict(TypedDict):
    """What the report comes to."""

    status: Status
    """`stopped`: `--break` raised. `incomplete`: no alarm, but not all was run or recorded."""
    caution: NotRequired[bool]
    """The status is `clean`, but the headline is no all-clear."""
    headline: Prose
    summary: Prose


class Recorded(TypedDict):
    """The graph, the version history and the replay."""

    nodes: list[GraphNode]
    """In the order of creation, so a node's inputs come before it."""
    groups: list[Group]
    """A group comes after its parent."""
    writes: list[Write]
    operations: list[Operation]
    backwards: list[Backward]
    steps: list[Step]
    replay_notice: NotRequired[Prose]
    """Which passes of a loop the steps are."""
    opening_backward: NotRequired[BackwardId]
    """The backward pass to open on. With none, all nodes are drawn."""
    left_out: NotRequired[int]
    """How many nodes were left out of a large report."""


class Report(Verdict, Recorded):
    """A gradwatch report. Any object in it may gain fields.

    `Prose` is a sentence with CommonMark code spans and no other markup.
    The schema's keyword `indexInto` names the table that an integer points into.
    """

    schema: Literal[1]
    versions: Versions
    language: NotRequired[str]
    """That of its sentences, such as `zh`. With none, it is English."""
    notices: list[Prose]
    """What was not recorded or was left out."""
    findings: list[Finding]
    """The one that PyTorch raised comes first."""
    sources: list[Source]
    sites: list[Site]
    stacks: list[list[SiteId]]
    """Each stack is a list of sites, outermost first."""
    tensors: list[Tensor]
    quiz: NotRequired[Quiz]
    """With `--quiz`: the viewer keeps the outcome back until it is asked for."""
    annotated: NotRequired[bool]
    """It has the fields that say how to show it, which the first release did not write."""
