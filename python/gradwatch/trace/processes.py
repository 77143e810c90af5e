"""The processes that watched code starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Child:
    name: str
    """Its command, or what `multiprocessing` calls it."""
    rank: int | None = None
    """Its place in a distributed job."""
    by_user: bool = False
    """The user's own line started it, not a library's."""
    has_run_backward: bool = False

    @property
    def is_sure_to_train(self) -> bool:
        return self.has_run_backward or self.rank is not None


class Follower(Protocol):
    """A host that carries its watch into new processes."""

    def function_for(self, child: Child, function: Callable[..., Any]) -> Callable[..., Any]:
        """What the child should call in place of `function`."""

    def arguments_for(self, child: Child, arguments: list[str]) -> list[str]:
        """What the child's Python should get in place of a script or `-m`, and what follows."""

    def note_started(self, stand_in: object, pid: int) -> None:
        """`stand_in` is what one of the two above returned."""

    def note_first_pass(self) -> None:
        """This very process has begun to train."""
