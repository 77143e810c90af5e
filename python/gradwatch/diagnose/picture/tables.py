"""The report's shared tables, which its other parts refer to by index."""

import os
from types import CodeType
from typing import Any

from gradwatch.diagnose.display.clipping import clip_site
from gradwatch.diagnose.source import names, syntax
from gradwatch.diagnose.source.names import Namer
from gradwatch.format import types as fmt
from gradwatch.format.types import present
from gradwatch.settings import working_folder
from gradwatch.trace.frames import (
    PACKAGE_FOLDER,
    all_frames,
    is_library_file,
    is_torch_file,
    is_users_file,
)
from gradwatch.trace.installed import installed_as
from gradwatch.trace.model import Call, Memory, Node, Save, Write
from gradwatch.trace.sources import Site, Source

MOST_ALIASES = 6
MOST_LINE_CHARACTERS = 2000


def short_path(filename: str) -> str:
    if not filename.startswith("<") and (installed := installed_as(filename)):
        return installed.replace(os.sep, "/")
    inside = any(filename.startswith(f"{folder}{os.sep}") for folder in working_folder())
    return os.path.relpath(filename) if inside else os.path.basename(filename)


_DISPATCHER = "handle_torch_function"


class Tables:
    def __init__(self, namer: Namer) -> None:
        self.namer = namer
        self.sources: list[fmt.Source] = []
        self.sites: list[fmt.Site] = []
        self.stacks: list[list[int]] = []
        self.tensors: list[fmt.Tensor] = []
        self.makers: dict[Call | Memory, Node] = {}
        """The node of each call's result, and of each leaf."""
        self._sources: dict[Source, int] = {}
        self._sites: dict[object, int] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._calls: dict[Call, dict[Any, Any]] = {}
        self._tensors: dict[Memory, int] = {}

    def source(self, source: Source) -> int:
        if source not in self._sources:
            self._sources[source] = len(self.sources)
            self.sources.append(_describe_source(source))
        return self._sources[source]

    def site(self, site: Site | None) -> fmt.Site | None:
        """It is also listed, since the viewer selects a line by its index."""
        self.site_index(site)
        return self.describe_site(site) if site else None

    def describe_site(self, site: Site) -> fmt.Site:
        whole: fmt.Site = {
            "line": site.line,
            "code": site.code,
            "source": self.source(site.source),
            **present(
                function=None if site.function == "<module>" else site.function,
                span=self._span(site),
                library=not site.is_users,
            ),
        }
        return clip_site(whole, MOST_LINE_CHARACTERS)

    def _span(self, site: Site) -> list[int] | None:
        line, last, start, end = site.span
        if end == 0 or not site.source.quotes_as_compiled(line):
            return None
        text = site.code.encode()
        stop = len(text[:end].decode(errors="ignore")) if last == line else len(site.code)
        return [len(text[:start].decode(errors="ignore")), stop]

    def site_index(self, site: Site | None) -> int | None:
        if site is None:
            return None
        key = (site.source, site.span)
        if key not in self._sites:
            self._sites[key] = len(self.sites)
            self.sites.append(self.describe_site(site))
        return self._sites[key]

    def location(self, call: Call | None) -> dict[Any, Any]:
        """The `site` and `stack` fields for a call."""
        if call is None:
            return {}
        if call not in self._calls:
            site = self.site_index(self.namer.sites.of(call))
            self._calls[call] = present(site=site, stack=self.stack(call, within_torch=False))
        return self._calls[call]

    def stack(self, call: Call, within_torch: bool = True) -> int | None:
        """PyTorch's own frames are much of a report's size, so only findings keep them."""
        recorded = list(all_frames(call.frames, call.scope))
        # A function that hands its call to the mode is run twice, which unwatched it is not.
        doubles = {at + 1 for at, (code, _) in enumerate(recorded) if code.co_name == _DISPATCHER}
        frames = [
            frame
            for at, frame in enumerate(recorded)
            if not (
                _is_plumbing(frame[0]) or (at in doubles and is_torch_file(frame[0].co_filename))
            )
            and (within_torch or not is_torch_file(frame[0].co_filename))
        ]
        has_own = any(is_users_file(code.co_filename) for code, _ in frames)
        is_start = is_users_file if has_own else is_library_file
        while frames and not is_start(frames[-1][0].co_filename):
            frames.pop()
        indexes = (self.site_index(self.namer.sites.at(*frame)) for frame in reversed(frames))
        stack = tuple(index for index in indexes if index is not None)
        if stack and stack not in self._stacks:
            self._stacks[stack] = len(self.stacks)
            self.stacks.append(list(stack))
        return self._stacks.get(stack)

    def tensor(self, memory: Memory, save: Save | None = None, write: Write | None = None) -> int:
        if memory not in self._tensors:
            self._tensors[memory] = len(self.tensors)
            self.tensors.append(self._describe(memory, save, write))
        entry = self.tensors[self._tensors[memory]]
        version = (
            save.seen_version if save else write.after if write and not write.own_counter else 0
        )
        entry["version"] = max(entry["version"], version)
        return self._tensors[memory]

    def _describe(self, memory: Memory, save: Save | None, write: Write | None) -> fmt.Tensor:
        namer = self.namer
        aliases: dict[str, fmt.Alias] = {}
        for alias in memory.aliases or ():
            site = self.site_index(namer.sites.of(alias.call))
            op = names.op_name(alias.call.op)
            made = namer.syntax.of(alias.call)
            is_written = made and syntax.is_store(made[1])  # as in `y[0] *= 2`
            if (
                not is_written
                and syntax.is_direct(alias.call)
                and (name := namer.assigned(alias.call) or namer.expression(alias.call))
            ):
                aliases[name] = {"name": name, "op": op, **present(site=site)}
        name = namer.tensor(memory, save, write).plain
        aliases.pop(name, None)
        return {
            "name": name,
            "shape": plain_shape(self._shape_of(name, memory)),
            "dtype": names.dtype_name(memory.dtype),
            "device": str(memory.device or ""),
            "version": 0,
            **present(
                within=namer.within(names.maker_of(memory, save)),
                aliases=list(aliases.values())[:MOST_ALIASES],
            ),
        }

    def _shape_of(self, name: str, memory: Memory) -> tuple[int, ...]:
        """The named tensor may be a view of what an op made, as `linear`'s result is."""
        for node in (self.makers.get(memory), memory.origin and self.makers.get(memory.origin)):
            if node and node.shape is not None and self.namer.label(node) == name:
                return node.shape
        return memory.shape


def _describe_source(source: Source) -> fmt.Source:
    if cell := source.cell:
        return {
            "kind": "cell",
            "label": cell.label,
            **present(cell_id=cell.cell_id, text=cell.text),
        }
    # A library's path would only put this machine's layout into a shared notebook.
    is_file = is_users_file(source.filename) and os.path.exists(source.filename)
    path = os.path.abspath(source.filename) if is_file else None
    length = source.compiled.rstrip().count("\n") + 1 if path and source.compiled else None
    label = short_path(source.filename)
    return {"kind": "file", "label": label, **present(path=path, length=length)}


def plain_shape(shape: tuple[Any, ...]) -> list[int]:
    """A ragged or symbolic size becomes -1."""
    return [size if type(size) is int else -1 for size in shape]


def _is_plumbing(code: CodeType) -> bool:
    if code.co_filename.startswith(PACKAGE_FOLDER):
        return True
    return code.co_name in (_DISPATCHER, "inner", "wrapper") and is_torch_file(code.co_filename)
