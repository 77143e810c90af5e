"""Leaving Python numbers as the tensors that they came from, up to where they become one again.

That holds within one function, where they are only computed with, gathered or printed.
"""

import ast
from collections.abc import Collection

from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import Patch, UnsureError, require
from gradwatch.diagnose.source.syntax import (
    Located,
    Tree,
    called_name,
    is_after,
    is_store,
    names_in,
    paired,
    start_of,
)

_ARITHMETIC = ast.Add | ast.Sub | ast.Mult | ast.Div | ast.Pow | ast.USub


class Numbers:
    def __init__(self, tree: Tree, exits: list[Located], tensors: Collection[ast.AST]) -> None:
        """`exits` take the numbers out. `tensors` are the expressions known to give a tensor."""
        self._tree, self._tensors, self._home = tree, tensors, tree.function(exits[0])
        self._values: dict[ast.AST, bool] = {}
        """The expressions that will have a graph, and whether each is a list."""
        self.patch = Patch()
        self.variables: set[Path] = set()
        self.ends: list[Located] = []
        """Where the numbers go into a tensor."""
        for call in exits:
            require(tree.function(call) is self._home)
            match call:
                case ast.Call(ast.Attribute(given, "item")) | ast.Call(ast.Name("float"), [given]):
                    edits.unwrap(self.patch, tree, call, given)
                    self._follow(call, False)
                case _:
                    raise UnsureError
        # Numbers that go into tensors of their own may be a prediction and its target.
        require(len(exits) == 1 or len({*self.ends}) == 1)
        for value in self._values:
            self._check(value)

    def _follow(self, value: ast.expr, is_list: bool) -> None:
        if value in self._values:
            return
        self._values[value] = is_list
        match user := self._tree.parents[value]:
            case ast.Call(ast.Attribute(attr="tensor"), [_]):
                self._rebuild(user, value, is_list)
            case ast.Assign([ast.Name(name)]):
                self._follow_variable(name, is_list)
            case ast.FormattedValue() | ast.Call(ast.Name("len" | "print")):
                pass
            case _ if is_list:
                self._follow_list(user)
            case _:
                self._follow_number(user)

    def _follow_list(self, user: ast.AST) -> None:
        match user:
            case ast.Call(ast.Name("sum"), [_]):
                self._follow(user, False)
            case _:
                require(isinstance(user, ast.Attribute) and user.attr == "append")

    def _follow_number(self, user: ast.AST) -> None:
        match user:
            case ast.BinOp() | ast.AugAssign() if user in self._tensors:
                self.ends.append(user)
            case ast.BinOp(op=op) | ast.UnaryOp(op) if isinstance(op, _ARITHMETIC):
                self._follow(user, False)
            case ast.AugAssign(ast.Name(name), op) if isinstance(op, _ARITHMETIC):
                self._follow_variable(name, False)
            case ast.List() | ast.ListComp() | ast.GeneratorExp():
                self._follow(user, True)
            case ast.Call(ast.Attribute(ast.Name(name), "append")):
                self._follow_variable(name, True)
            case _:  # where its name has a method called on it, that is a tensor's
                require(isinstance(user, ast.Attribute))

    def _follow_variable(self, name: str, is_list: bool) -> None:
        """Until its name is given to the tensor that is made of it."""
        tree = self._tree
        self.variables.add((name,))
        for use in sorted(tree.mentions(self._home, name), key=start_of):
            renaming = (end for end in self.ends if name in tree.stored_by(tree.statement(end)))
            if not (is_store(use) or any(is_after(use, end) for end in renaming)):
                self._follow(use, is_list)

    def _rebuild(self, call: ast.Call, value: ast.expr, is_list: bool) -> None:
        require({given.arg for given in call.keywords} <= {"requires_grad", "device"})
        given = (one for (name,) in self.variables for one in self._given_to(name))
        # `stack` takes no plain number, which `float` may have been given.
        may_be_plain = (
            isinstance(one, ast.Constant) or called_name(one) == "float"
            for one in (*given, *self._values)
        )
        require(not (is_list and any(may_be_plain)))
        self.ends.append(call)
        stack = self._tree.text(call.func).removesuffix("tensor") + "stack"
        edits.unwrap(self.patch, self._tree, call, value, stack if is_list else "")

    def _check(self, value: ast.AST) -> None:
        match user := self._tree.parents[value]:
            case ast.BinOp(left, op, right):
                # Of two numbers that are no terms of a sum, one may be a target or a weight.
                other = right if left is value else left
                is_term = other in self._values and isinstance(op, ast.Add)
                is_count = called_name(other) == "len"
                require(is_term or is_count or not self._has_a_number(other))
            case ast.List(parts):
                require(all(part in self._values for part in parts))
            case ast.Attribute(ast.Name(name), "append"):
                require(set(getattr(self._tree.parents[user], "args", ())) <= self._values.keys())
                require(self._given_to(name))  # or else it outlives the function, as a log does
            case ast.Assign([ast.Name(name)]):  # a later `+=` could write to the tensor itself
                updates = (one for one in ast.walk(self._home) if isinstance(one, ast.AugAssign))
                require(all(self._tree.text(one.target) != name for one in updates))

    def _has_a_number(self, value: ast.AST) -> bool:
        """One that came out of a tensor, in it or in what its variables are given."""
        sources = (value, *(one for name in names_in(value) for one in self._given_to(name)))
        parts = (part for source in sources for part in ast.walk(source))
        return any(part in self._values or called_name(part) in ("item", "float") for part in parts)

    def _given_to(self, name: str) -> list[ast.expr]:
        statements = (one for one in ast.walk(self._home) if isinstance(one, ast.Assign))
        pairs = (pair for one in statements for pair in paired(one.targets[0], one.value))
        return [value for target, value in pairs if getattr(target, "id", None) == name]
