"""Whether a pass is another optimizer's loss, as a critic's is, whose cut is then meant."""

from gradwatch.trace.cuts import FollowedPass, Starved
from gradwatch.trace.model import Call


def other_step(followed: FollowedPass, starved: Starved) -> Call | None:
    """One that used its gradients. An encoder and a decoder step with no forward pass between."""
    if len(starved.weights) < starved.trainable:
        return None
    own = {step.nodes_so_far for step in followed.steps if step.optimizer == starved.optimizer}
    is_shared = any(step.nodes_so_far in own for step in followed.steps[:1])
    return followed.steps[0].call if followed.steps and not is_shared else None


def is_own(followed: FollowedPass, starved: Starved) -> bool:
    """Only the starved optimizer steps after it, and has nothing else to learn from."""
    stepping = {step.optimizer for step in followed.steps}
    return stepping == {starved.optimizer} and len(starved.weights) == starved.trainable
