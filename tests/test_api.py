import re
from pathlib import Path

import pytest
import torch

import gradwatch
from processes import run_python

PACKAGE = Path(gradwatch.__file__).parent
LAYERS = ["trace", "record", "diagnose", "render", "hosts"]


def test_report_is_there_after_an_exception_and_is_the_last():
    with pytest.raises(RuntimeError), gradwatch.watch() as watcher:
        result = torch.ones(2, requires_grad=True).exp()
        result += 1
        result.sum().backward()
    assert watcher.report is gradwatch.last()
    assert watcher.report.findings[0]["writes"][0]["site"]["code"].strip() == "result += 1"
    with pytest.raises(gradwatch.GradwatchError, match="already run"):
        watcher.start()


def test_break_on_write_raises_at_the_write():
    with pytest.raises(gradwatch.StaleWriteError) as caught, gradwatch.watch(break_on_write=True):
        result = torch.ones(2, requires_grad=True).exp()
        result.data.zero_()
    assert str(caught.traceback[-1].statement).strip() == "result.data.zero_()"


def test_last_before_any_watch_says_so(tmp_path):
    code = "import gradwatch, sys\nassert 'torch' not in sys.modules\ngradwatch.last()"
    assert "Nothing has been watched yet" in run_python("-c", code, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("fake", "message"),
    [
        ("__version__ = '2.4.1+cu121'", "needs PyTorch 2.5 or newer, but this is 2.4.1+cu121"),
        ("__version__ = '9.0'", "does not support PyTorch 9.0"),
        ("raise ImportError('no libtorch')", "cannot import it: no libtorch"),
    ],
)
def test_unsupported_torch_gets_one_clear_message(tmp_path, fake, message):
    (tmp_path / "torch.py").write_text(fake)
    error = run_python("-c", "import gradwatch; gradwatch.watch().start()", cwd=tmp_path).stderr
    assert message in error.splitlines()[-1]
    assert error.count("Traceback") == 1


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_only_at_earlier_layers(layer):
    text = "".join(path.read_text(encoding="utf-8") for path in (PACKAGE / layer).glob("*.py"))
    imported = set(re.findall(r"(?:from|import) gradwatch\.(\w+)", text))
    assert not imported & set(LAYERS[LAYERS.index(layer) + 1 :])
    if layer in ("trace", "diagnose"):
        assert not re.search(r"^\s*(import|from) torch\b", text, re.MULTILINE)
