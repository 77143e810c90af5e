"""A result of weights that go on learning is kept from its first use."""

import ast

from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.caches import Cache, cache_of
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.evidence.values import nodes_in
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.each_member import for_all_members
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.fixes.repeating import makes_something_new
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.syntax import (
    TELL_NO_VALUES,
    Tree,
    called_name,
    is_store,
    last_name,
    names_in,
    parameters_in,
)
from gradwatch.wording import code, listing


def _outdated_caches(story: Story) -> list[Cache]:
    """Noise in one would be drawn again."""
    results = story.training.results_to_renew
    require(story.is_repeated and story.training.outdated and results)
    found = [*dict.fromkeys(known(cache_of(story, old)) for old in results)]
    require(not any(makes_something_new(n) for cache in found for n in ast.walk(cache.block)))
    return found


def drop_decorator(story: Story) -> Fix:
    patch = Patch()
    names = [code(_undecorate(story, cache, patch)) for cache in _outdated_caches(story)]
    patch = retention.drop_needless(story, patch)
    return offer(story, "drop_cache", patch, function=listing(names))


def _undecorate(story: Story, cache: Cache, patch: Patch) -> str:
    tree, block, decorator = cache
    function = as_kind(block, ast.FunctionDef)
    trees = {tree, *(activation.tree for activation in story.activations)}
    for node in (n for one in trees for n in one.parents if isinstance(n, ast.Attribute)):
        is_managed = last_name(node.value) == function.name and node.attr.startswith("cache_")
        require(not is_managed and (node.attr != function.name or isinstance(node.ctx, ast.Load)))
    if last_name(decorator) == "cached_property":
        patch.replace(tree, decorator, "property")
    else:
        patch.remove_lines(tree, decorator)
    return function.name


@in_some_function
def empty_after_step(story: Story, activation: Activation) -> Fix:
    """It is filled under `if self.table is None:` or `if key not in self.tables:`."""
    turn = Turn(story, activation)
    emptyings = [line for cache in _outdated_caches(story) for line in _emptyings(turn, cache)]
    lines, end = for_all_members(turn, emptyings), turn.end([])
    patch = Patch().insert_after(activation.tree, end, lines)
    for start in turn.start_after_other_use([path for path, _ in emptyings], end):
        patch.insert_before(activation.tree, start, lines)
    patch = retention.drop_needless(story, patch)
    return offer(story, "empty_cache", patch, results=story.results_among(story.training.to_renew))


def _emptyings(turn: Turn, cache: Cache) -> list[tuple[flow.Path, list[str]]]:
    story, activation, (tree, block, keeper) = turn.story, turn.activation, cache
    require(_depends_on_its_key_alone(tree, as_kind(block, ast.If)))
    is_keyed = keeper is not as_kind(tree.parents[keeper], ast.Compare).left
    emptying = ".clear()" if is_keyed else " = None"
    found = activation.bindings.everything({path[0] for path in turn.access.changes if path})
    held = {
        path: nodes_in(value) for path, value in found if flow.name_of(path) == last_name(keeper)
    }
    paths = [path for path, nodes in held.items() if path in turn.access.changes and nodes]
    # The block may fill other variables too, in the same call of its module.
    own = [old for old in story.training.results_to_renew if cache_of(story, old) == cache]
    kept = {node for path in paths for node in held[path]}
    calls = {node.call.scope for node in kept if node.call}
    require(all(old in kept or (old.call and old.call.scope in calls - {None}) for old in own))
    require(all(path[1:] and activation.bindings.can_assign(path) for path in paths))
    return [(path, ["".join(path) + emptying]) for path in paths]


def _depends_on_its_key_alone(tree: Tree, block: ast.If) -> bool:
    """What was worked out from the first batch may be meant to stay as it is."""
    home = list(ast.walk(tree.function(block)))
    own = parameters_in(tree.function(block))
    own |= {n.id for n in home if isinstance(n, ast.Name) and is_store(n)}
    inside = [n for n in ast.walk(block) if isinstance(n, ast.Name)]
    parents = tree.parents
    used = (n for n in inside if getattr(parents[n], "attr", None) not in TELL_NO_VALUES)
    needed = {n.id for n in used if called_name(parents[n]) != "len"}
    return needed & own <= names_in(block.test) | {n.id for n in inside if is_store(n)}
