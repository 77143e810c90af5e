"""The variable or attribute that holds a result which installed code made."""

from typing import NamedTuple

from gradwatch.diagnose.evidence.bindings import Bindings
from gradwatch.diagnose.evidence.scene import Scene
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.syntax import is_direct
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Instance, TensorValue


class Keeper(NamedTuple):
    name: str
    is_installed: bool


def keeper_of(scene: Scene, old: Node) -> Keeper | None:
    """What holds the result, or has since taken the next one in its place."""
    found = [
        Keeper("".join(path), _is_in_installed_object(activation.bindings, path))
        for activation in (scene.activations if old.call and not is_direct(old.call) else ())
        for path, value in activation.bindings.everything()
        if isinstance(value, TensorValue) and value.node and _is_made_like(scene, value.node, old)
    ]
    # A layer may return its state too, and go on from the one that it kept.
    return max(found, key=lambda keeper: keeper.is_installed, default=None)


def _is_made_like(scene: Scene, one: Node, old: Node) -> bool:
    if not (one.call and old.call and scene.is_alike(one, old)):
        return False
    modules = (call.scope and call.scope.module for call in (one.call, old.call))
    return one.call.frames[:1] == old.call.frames[:1] and next(modules) is next(modules)


def _is_in_installed_object(bindings: Bindings, path: Path) -> bool:
    owners = (bindings.at(path[:end]) for end in range(len(path) - 1, 0, -1))
    nearest = next((owner for owner in owners if isinstance(owner, Instance)), None)
    return nearest is not None and not nearest.is_users
