"""The work on a call under saved-tensor hooks, or within a custom Function or a backward pass.

Its trails note it, so that a recomputation can be compared with its forward pass, and the hooks
are wrapped while it runs. Every call of a checkpointed model comes here twice in each step.
"""

from threading import get_ident
from typing import Any
from weakref import ref

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls.entries import Entry
from gradwatch.record.intercept import checkpoints, repeats
from gradwatch.record.intercept.saved_hooks import Dropper, Hooks, Packer
from gradwatch.record.passes import running
from gradwatch.record.recomputed.first_run import FirstRun
from gradwatch.record.recomputed.recomputation import Outcome, Recomputation
from gradwatch.record.recomputed.trail import TRAIL, Invocation, Trail
from gradwatch.record.saves import graph, live
from gradwatch.record.torch import checkpointing, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.model import Call, Node


class EnclosedCall:
    run: running.RunningPass | None = None
    hooks: Hooks | None = None
    """The user's or a checkpoint's own."""
    checkpoint: FirstRun | None = None
    """The non-reentrant one whose forward pass it is in."""
    _packer: Packer | None = None
    _repeat: Recomputation | None = None
    """That of a non-reentrant checkpoint."""
    _is_judged = False

    def __init__(
        self,
        call: Call,
        operands: list[Tensor],
        addresses: tuple[int, ...],
        hooks: Hooks | None,
        is_eager: bool,
    ) -> None:
        self._call, self._operands, self._given = call, operands, addresses
        trails: dict[Trail, Any] = {}
        self._trails: dict[Trail, Invocation] = trails
        """Checkpoints nest, so one call can be in a forward pass and in a recomputation at once."""
        self._is_eager, self.is_routine = is_eager, not (is_eager or live.exposed)
        """Unless it writes, it needs no closer look."""
        if running.under_way and (run := running.current()):
            self.run, call.in_backward = run, True
            if live.on_gradients or run.is_tainted:
                self.is_routine = False
        if hooks:
            if isinstance(pack := hooks[0], Packer):  # wrapped already, for an enclosing call
                pack, _ = hooks = pack.hooks
            self.hooks = hooks
            trail = getattr(pack, TRAIL, None)
            if trail := trail or checkpoints.open_trail(pack, call.time, self.run):
                trails[trail] = None
                if isinstance(trail, FirstRun):
                    self.checkpoint = trail
                else:
                    self._repeat = trail
        if checkpoints.reentrant and (function := checkpoints.reentrant.get(get_ident())):
            trails[function] = None
        if self.run and not self._repeat and (again := checkpoints.repeat_in(self.run, call)):
            trails[again] = None

    @property
    def rereads(self) -> list[live.LiveSave]:
        """What the function that it helps to recompute had read from outside."""
        repeats = (trail for trail in self._trails if isinstance(trail, Recomputation))
        return next((one.first.saves for one in repeats), [])

    def begin(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        targets: list[Tensor] | None,
    ) -> Packer | None:
        """`targets` is None if it cannot write. Returns the hooks for it to run under."""
        call, operands = self._call, self._operands
        for trail in (trails := self._trails):
            trails[trail] = one = Invocation(trail, op, call, args, kwargs, operands, self._given)
            if watches.options.deep:
                one.sketch_inputs(operands)
                self._is_judged = True
            if trail.add(one, operands, targets):
                self._is_judged = True
        if not (hooks := self.hooks):
            return None
        run, checkpoint = self.run, self.checkpoint
        if run and not (checkpoint or self._is_judged or self._packs_matter(run, hooks)):
            return None
        # The nodes of these are recorded at once, and saves cannot be added to them later.
        is_recorded = self._is_eager or run or not (targets is None or op.kind is Kind.NORM)
        if checkpoint and not (is_recorded or self._is_judged):
            packer: Packer = Dropper(hooks, call, checkpoint)
        else:
            packer = Packer(hooks, call, checkpoint)
        if self._is_judged:
            packer.packed = []
        self._packer = packer
        return packer

    def _packs_matter(self, run: running.RunningPass, hooks: Hooks) -> bool:
        """A recomputation repeats the forward pass, so if no write reached that, none will now."""
        if self._repeat:
            return run.is_tainted or bool(run.reads and self._repeat.first.has_live_packs)
        return bool(run.reads) or not checkpointing.is_recomputation_pack(hooks[0])

    def fail(self, error: Exception) -> None:
        for trail in self._trails:
            if isinstance(trail, Recomputation):
                trail.raised = str(error)
        packed = self._take_packed()
        if self._is_judged and checkpointing.is_early_stop(error):
            self._judge([], packed, [])

    def finish(
        self, entry: Entry | None, roots: list[RealNode], results: list[Tensor], made: list[Node]
    ) -> None:
        """`results` are the tensors that it made or wrote, and `made` its recorded nodes."""
        call, forms = self._call, []
        for tensor in results:
            forms.append((tensors.shape(tensor), tensor.dtype))
        for trail, invocation in self._trails.items():
            invocation.forms, invocation.has_nodes = forms, bool(roots)
            invocation.nodes_made = entry.end - entry.first if entry else 0
            if invocation.is_unsettled and isinstance(trail, FirstRun):
                trail.settle(invocation, self._operands, results)
            for address in call.results:
                if address not in self._given:
                    trail.made[address] = call.time
        if entry and self.checkpoint:
            entry.rereads = ref(self.checkpoint.saves)
        if self._is_judged:
            if entry and not self._packer and any(one.is_suspect for one in self._trails.values()):
                made = [*made, *graph.record_call(entry, roots, saves_only=True).values()]
            self._judge(results, self._take_packed(), made)

    def _take_packed(self) -> list[Tensor]:
        if not (self._packer and (packed := self._packer.packed)):
            return []
        self._packer.packed = None
        return packed

    def _judge(self, results: list[Tensor], packed: list[Tensor], made: list[Node]) -> None:
        operands, returned = self._operands, self._call.results
        is_written = any(one is other for one in results for other in operands)
        is_view = bool(returned) and not is_written and set(returned) <= set(self._given)
        saved = [(tensors.address(tensor), tensors.region(tensor)) for tensor in packed]
        saved += [
            (one.address, one.region) for node in made for one in node.saves if not one.unread
        ]
        for trail, invocation in self._trails.items():
            if invocation.inputs is not None and not is_view:
                packs_both_times = trail in (self.checkpoint, self._repeat)
                invocation.sketch_outputs(results, packed if packs_both_times else [])
            if isinstance(trail, Recomputation) and invocation.is_suspect:
                trail.judge(invocation, Outcome(operands, results, is_view, saved))
                if self.run and trail is self._repeat:
                    repeats.of(self.run).note(trail)
