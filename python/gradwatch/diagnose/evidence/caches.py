"""What keeps an old result from its first use: a decorator, or an `if` that looks it up."""

import ast
from itertools import pairwise
from typing import NamedTuple

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source.syntax import Tree, last_name
from gradwatch.trace import graphs
from gradwatch.trace.model import Call, Node

_MEMOIZING = ("cache", "lru_cache", "cached_property")


class Cache(NamedTuple):
    tree: Tree
    block: ast.FunctionDef | ast.If
    keeper: ast.expr
    """The decorator, or the variable that is looked at."""


def are_cached(story: Story, results: list[Node]) -> bool:
    return bool(results) and all(cache_of(story, old) for old in results)


def cache_of(story: Story, old: Node) -> Cache | None:
    """The innermost within which all of its graph was made."""
    calls = {node.call for node in graphs.reachable([old]) if not node.leaf}
    first, *others = [_around(story, call) for call in calls] or [[]]
    return next((cache for cache in first if all(cache in other for other in others)), None)


def _around(story: Story, call: Call | None) -> list[Cache]:
    places = filter(None, map(story.syntax.at, story.sites.user_stack(call) if call else []))
    steps = ((tree, *pair) for tree, node in places for pair in pairwise(tree.ancestors(node)))
    return [
        Cache(tree, block, keeper)
        for tree, part, block in steps
        if isinstance(block, ast.FunctionDef | ast.If) and part in block.body
        if (keeper := _keeper(block))
    ]


def _keeper(block: ast.FunctionDef | ast.If) -> ast.expr | None:
    if isinstance(block, ast.FunctionDef):
        named = ((one, last_name(getattr(one, "func", one))) for one in block.decorator_list)
        return next((decorator for decorator, name in named if name in _MEMOIZING), None)
    match block.test.values[0] if isinstance(block.test, ast.BoolOp) else block.test:
        case ast.Compare(kept, [ast.Is()], [ast.Constant(None)]) | ast.Compare(
            _, [ast.NotIn()], [kept]
        ):
            return kept
    return None
