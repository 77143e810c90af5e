"""Cutting a recording loose from the records that later watches go on changing."""

from collections import deque
from dataclasses import is_dataclass
from typing import Any

from gradwatch.trace.model import Alias, Call, Hit, Module, Pass, Target
from gradwatch.trace.recording import Recording

_SETTLED = (Alias, Call, Module, Pass, Target)


def freeze(recording: Recording) -> None:
    """A graph that backward has freed can change no more, so a healthy loop copies nothing."""
    runs = [backward.run for backward in recording.backwards.values()]
    has_news = recording.incidents or recording.starved
    if has_news or recording.loose_nodes or not all(run.frees_all for run in runs):
        copier = _Copier()
        for name in ("incidents", "backwards", "operations", "loose_nodes", "starved"):
            setattr(recording, name, copier.copied(getattr(recording, name)))
        copier.finish()


class _Copier:
    """Unlike `deepcopy` it does not recurse along a graph, which can be thousands of nodes deep."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._unfinished: list[Any] = []
        self._is_record: dict[type, bool] = {}

    def copied(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, set, frozenset, tuple):
            return kind(map(self.copied, value))
        if kind is deque:
            return deque(map(self.copied, value), value.maxlen)
        if kind is Hit:
            return value._replace(write=self.copied(value.write))
        if kind not in self._is_record:
            self._is_record[kind] = kind is dict or (is_dataclass(kind) and kind not in _SETTLED)
        if not self._is_record[kind]:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, (twin := {} if kind is dict else object.__new__(kind))
            self._unfinished.append((value, twin))
        return self._copies[id(value)][1]

    def finish(self) -> None:
        while self._unfinished:
            value, twin = self._unfinished.pop()
            if type(value) is dict:
                twin.update(map(self.copied, value.items()))
                continue
            for name in value.__dataclass_fields__:
                member = getattr(value, name)
                is_plain = member is None or type(member) in (int, bool, str)
                object.__setattr__(twin, name, member if is_plain else self.copied(member))
