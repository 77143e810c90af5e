"""The viewer as an ipywidget, for front ends that load no JupyterLab extension."""

from typing import Any, Literal

import anywidget
import ipywidgets
import traitlets

from gradwatch.format.packing import pack
from gradwatch.format.types import (
    Report,
)
from gradwatch.render.assets import read_asset
from gradwatch.render.text import to_fallback
from gradwatch.wording import say

_Table = Literal["nodes", "tensors", "operations", "sites", "steps"]
_TABLE_OF_KIND: dict[str, _Table] = {
    "node": "nodes",
    "tensor": "tensors",
    "operation": "operations",
    "site": "sites",
}


class _Engine(anywidget.AnyWidget):
    """Carries the layout worker to the browser. It is large, so all viewers share one."""

    _esm = "export default {};"
    source = traitlets.Unicode().tag(sync=True)


class ViewerWidget(anywidget.AnyWidget):
    """The interactive viewer. Its two traits follow the user, and can be set or observed.

    `selection` is `None` or, say, `{"kind": "node", "id": 3}`: an index into the report's `nodes`,
    `tensors`, `operations` or `sites`. `step` is an index into `steps`, or `None` outside a replay.
    """

    _esm = read_asset("widget.js")
    _report = traitlets.Dict().tag(sync=True)
    _engine = traitlets.Instance(_Engine).tag(sync=True, **ipywidgets.widget_serialization)
    selection = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    step = traitlets.Int(default_value=None, allow_none=True).tag(sync=True)

    def __init__(self, report: Report, engine: _Engine) -> None:
        self._unpacked = report
        # It has no width of its own, and would shrink to nothing in an `HBox`.
        super().__init__(_report=pack(report), _engine=engine, layout={"width": "100%"})

    @traitlets.validate("selection")
    def _check_selection(self, proposal: Any) -> Any:
        selection = proposal["value"]
        if selection is not None:
            if selection.get("kind") not in _TABLE_OF_KIND:
                kinds = ", ".join(_TABLE_OF_KIND)
                raise traitlets.TraitError(say("misuse.selection_kind", kinds=kinds))
            self._check_index(_TABLE_OF_KIND[selection["kind"]], selection.get("id"))
        return selection

    @traitlets.validate("step")
    def _check_step(self, proposal: Any) -> Any:
        if proposal["value"] is not None:
            self._check_index("steps", proposal["value"])
        return proposal["value"]

    def _check_index(self, table: _Table, index: object) -> None:
        count = len(self._unpacked[table])
        if type(index) is not int or not 0 <= index < count:
            raise traitlets.TraitError(say("misuse.index", index=index, count=count, table=table))

    def __repr__(self) -> str:
        # This is the output's plain text, and all that a reader with no kernel gets.
        return to_fallback(self._unpacked)


_engine: _Engine | None = None


def make_widget(report: Report) -> ViewerWidget:
    global _engine
    if _engine is None or _engine.comm is None:  # `Widget.close_all()` closes it
        _engine = _Engine(source=read_asset("layout-worker.js"))
    return ViewerWidget(report, _engine)
