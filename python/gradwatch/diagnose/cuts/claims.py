"""Whether a pass is another optimizer's loss, as a critic's is, whose cut is then meant."""

from gradwatch.trace.cuts import FollowedPass, Starved
from gradwatch.trace.model import Call


def other_step(followed: FollowedPass, starved: Starved, is_judging: bool) -> Call | None:
    """One that used its gradients. An encoder and a decoder step with no forward pass between.

    So may a GAN's two networks, but there the loss judges the cut values beside others.
    """
    if len(starved.weights) < starved.trainable or not followed.steps:
        return None
    if is_judging:
        return next(
            (one.call for one in followed.steps if one.optimizer != starved.optimizer), None
        )
    first = followed.steps[0]
    together = (step for step in followed.steps if step.nodes_so_far == first.nodes_so_far)
    return None if any(step.optimizer == starved.optimizer for step in together) else first.call


def is_own(followed: FollowedPass, starved: Starved) -> bool:
    """Only the starved optimizer steps after it, and has nothing else to learn from."""
    stepping = {step.optimizer for step in followed.steps}
    return stepping == {starved.optimizer} and len(starved.weights) == starved.trainable
