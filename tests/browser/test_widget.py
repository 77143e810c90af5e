"""The widget's Python side."""

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from traitlets import TraitError

from gradwatch.render.widget import make_widget


@pytest.mark.parametrize(
    ("trait", "value", "complaint"),
    [
        ("step", 99, "99 is not an index into the report's"),
        ("selection", {"kind": "node", "id": -1}, "-1 is not an index"),
        ("selection", {"kind": "edge", "id": 0}, "must be one of: node, tensor"),
    ],
)
def test_a_value_outside_the_report_is_refused(reports, trait, value, complaint):
    with pytest.raises(TraitError, match=complaint):
        setattr(make_widget(reports["tiny"]), trait, value)


def test_widgets_share_one_copy_of_the_layout_engine(reports):
    first, second = (make_widget(reports["tiny"]).get_state() for _ in range(2))
    assert first["_engine"] == second["_engine"]
    assert len(str(first)) < 300_000
