"""Trying a cause's rewrites, each on its own, and keeping the best."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite
from gradwatch.diagnose.source.patch import UnsureError, require

MOST_FIXES = 3
_T = TypeVar("_T")


def best_fixes(
    story: Story,
    rewrites: Iterable[Rewrite],
    guarded: Callable[[], AbstractContextManager[None]],
) -> list[Fix]:
    """In the order given. Advice is left out once there is an edit."""
    found: list[Fix] = []
    for rewrite in rewrites:
        with guarded(), suppress(UnsureError):
            fix = rewrite(story)
            known_edits = [other.edits for other in found]
            if fix.edits not in known_edits if fix.edits else not any(known_edits):
                found.append(fix)
        if len(found) == MOST_FIXES:
            break
    return found


def first_of(*rewrites: Rewrite) -> Rewrite:
    """Ways to do one thing, of which only the best is worth offering."""

    def rewrite(story: Story) -> Fix:
        for one in rewrites:
            with suppress(UnsureError):
                return one(story)
        raise UnsureError

    return rewrite


def when(condition: Callable[[Story], object], rewrite: Rewrite) -> Rewrite:
    def conditional(story: Story) -> Fix:
        require(condition(story))
        return rewrite(story)

    return conditional


def sure(rewrite: Rewrite) -> Rewrite:
    """Only where it keeps the result."""

    def keeping(story: Story) -> Fix:
        fix = rewrite(story)
        require(fix.keeps_result)
        return fix

    return keeping


def in_some_function(attempt: Callable[[Story, Activation], _T]) -> Callable[[Story], _T]:
    """Try in the function that ran backward, and then in each of its callers."""

    def rewrite(story: Story) -> _T:
        for activation in story.activations:
            with suppress(UnsureError):
                return attempt(story, activation)
        raise UnsureError

    return rewrite
