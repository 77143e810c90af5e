"""What must be run again after a fix. Each plan is carried out in IPython, to the all-clear."""

import importlib
import sys
import textwrap

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import gradwatch
from gradwatch.diagnose.picture.tables import Tables
from gradwatch.diagnose.rerun.plan import with_reruns
from gradwatch.diagnose.source.names import Namer
from gradwatch.trace.sources import cells

IMPORTS = "import torch\nfrom torch import nn"
DATA = "rows = torch.randn(4, 3)"
NET = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        y = self.layer(x).exp()
        y += 1
        return y
"""
ACTIVATE = "def activate(x):\n    y = x.exp()\n    y += 1\n    return y\n"
CALLER = NET.replace("self.layer(x).exp()\n        y += 1", "activate(self.layer(x))")
BUILD = "net = Net()"
OPTIMIZER = "opt = torch.optim.SGD(net.parameters(), lr=0.1)"
TRAIN = "%%gradwatch\nopt.zero_grad()\nnet(rows).sum().backward()\nopt.step()"
OUT_OF_PLACE = ("y += 1", "y = y + 1")


class Notebook:
    def __init__(self, shell, folder):
        self.shell, self.folder, self.cells = shell, folder, {}

    def write(self, **modules):
        for name, text in modules.items():
            path = self.folder / f"{name.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        importlib.invalidate_caches()

    def run(self, **texts):
        for name, text in texts.items():
            self.cells[name] = textwrap.dedent(text)
            result = self.shell.run_cell(self.cells[name], store_history=True, cell_id=name)
        return result

    def repair(self, *replacements, status="clean"):
        """Makes the edits, does what their plan says, and returns the plan."""
        assert gradwatch.last().alarms
        incident = next(iter(gradwatch.watcher._last._recording.incidents.values()))
        tables, edits = Tables(Namer()), []
        files = {cell.cell_id: name for name, cell in cells.items()}
        for where, old, new in replacements:
            source = tables.namer.sites.source(files.get(where) or str(self.folder / where))
            line = next(n for n, text in enumerate(source.lines) if old in text)
            texts = {"old": source.lines[line], "new": source.lines[line].replace(old, new)}
            edits.append({"source": tables.source(source), "line": line + 1, **texts})
        (fix,) = with_reruns([{"edits": edits}], incident, tables)
        for where, old, new in replacements:
            if where in self.cells:
                self.cells[where] = self.cells[where].replace(old, new)
            else:
                path = self.folder / where
                path.write_text(path.read_text().replace(old, new))
        plan = {}
        for step in fix["rerun"]:
            name = step.get("module") or tables.sources[step["source"]]["cell_id"]
            plan[name] = step["text"]
            if "module" in step:
                importlib.reload(sys.modules[name])
            else:
                assert self.run(**{name: self.cells[name]}).success
        assert gradwatch.last().status == status
        return plan

    def value(self, expression):
        return self.shell.ev(expression)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.syspath_prepend(tmp_path)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.InteractiveTB.set_mode("Minimal")
    cells.clear()
    shell.extension_manager.load_extension("gradwatch")
    notebook = Notebook(shell, tmp_path)
    notebook.run(imports=IMPORTS, data=DATA)
    yield notebook
    shell.extension_manager.unload_extension("gradwatch")
    InteractiveShell.clear_instance()
    cells.clear()
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def test_a_class_then_its_instance_and_optimizer_but_not_the_rest(notebook):
    notebook.run(net=f"{IMPORTS}\n{NET}", more_data="rows = torch.rand(4, 3)", build=BUILD)
    notebook.run(show="print(net)\nsaved = []\ntorch.set_printoptions()", optimizer=OPTIMIZER)
    notebook.run(save=f"torch.save(net.state_dict(), {str(notebook.folder / 'net.pt')!r})")
    notebook.run(typo="net.evall()", train=TRAIN)
    assert list(notebook.repair(("net", *OUT_OF_PLACE)).items()) == [
        ("net", "which defines `Net`"),
        ("build", "which builds `net` anew"),
        ("optimizer", "which builds `opt` anew"),
        ("train", "to check the fix"),
    ]
    assert notebook.value("opt.param_groups[0]['params'][0] is net.layer.weight")


def test_the_reports_own_fix_has_its_plan(notebook):
    notebook.run(net=NET, build=f"{BUILD}\n{OPTIMIZER}", train=TRAIN)
    report = gradwatch.last().to_dict()
    steps = report["findings"][0]["fixes"][0]["rerun"]
    assert [report["sources"][s["source"]]["cell_id"] for s in steps] == ["net", "build", "train"]


@pytest.mark.parametrize(
    "change",
    [
        "net.load_state_dict({k: torch.zeros_like(v) for k, v in net.state_dict().items()})",
        "for p in net.parameters():\n    p.data.fill_(0)",
        "nn.init.zeros_(net.layer.bias)",
        "def clear(model):\n    model.layer.bias.data *= 0\nclear(net)",
    ],
)
def test_what_was_done_to_the_old_model_is_done_to_the_new(notebook, change):
    notebook.run(
        net=NET, build=BUILD, change=change, train="%%gradwatch\nnet(rows).sum().backward()"
    )
    plan = notebook.repair(("net", *OUT_OF_PLACE))
    assert (list(plan), plan["change"]) == (
        ["net", "build", "change", "train"],
        "which changes `net`",
    )
    assert notebook.value("net.layer.bias.tolist()") == [0, 0, 0]


def test_a_function_that_is_looked_up_at_each_call_keeps_the_model(notebook):
    notebook.run(activate=ACTIVATE, net=CALLER, build=BUILD, optimizer=OPTIMIZER, train=TRAIN)
    assert list(notebook.repair(("activate", *OUT_OF_PLACE))) == ["activate", "train"]


def test_a_class_that_another_builds_from_and_cells_run_out_of_order(notebook):
    outer = "def make():\n    return nn.Sequential(Net(), nn.Tanh())"
    notebook.run(net=NET, outer=outer, build=f"%%time\nnet = make()\n{OPTIMIZER}")
    notebook.run(net=NET, imports=IMPORTS, train=TRAIN)
    assert list(notebook.repair(("net", *OUT_OF_PLACE))) == ["net", "build", "train"]


def test_a_graph_that_an_earlier_cell_built_is_built_again(notebook):
    notebook.run(
        weights="w = torch.ones(3, requires_grad=True)",
        forward="%%gradwatch\ny = w.exp()",
        total="%%gradwatch\ntotal = y.sum()",
        write="%%gradwatch\nshown = y.clamp_(max=2)",
        backward="%%gradwatch\ntotal.backward()",
    )
    plan = notebook.repair(("write", "clamp_", "clamp"))
    assert list(plan) == ["forward", "total", "write", "backward"]


def test_so_is_one_from_unwatched_cells(notebook):
    notebook.run(build="net = nn.Linear(3, 3)", first="h = net(rows)", second="y = h.exp()")
    notebook.run(last="%%gradwatch\ny += 1\ny.sum().backward()")
    plan = notebook.repair(("last", *OUT_OF_PLACE), status="incomplete")
    assert list(plan) == ["first", "second", "last"]


@pytest.mark.parametrize(
    ("start", "state"),
    [("h = torch.zeros(4, 3)", "h"), ("memory = {'h': torch.zeros(4, 3)}", "memory['h']")],
)
def test_a_state_that_holds_the_old_graph_starts_again(notebook, start, state):
    loop = f"""\
        %%gradwatch
        for _ in range(3):
            {state} = net(rows, {state})
            opt.zero_grad()
            {state}.sum().backward(retain_graph=True)
            opt.step()
            losses.append({state}.sum().item())"""
    notebook.run(build=f"net = nn.RNNCell(3, 3)\n{OPTIMIZER}\nlosses = []", start=start, loop=loop)
    plan = notebook.repair(("loop", "opt.step()", f"opt.step(); {state} = {state}.detach()"))
    assert list(plan) == ["start", "loop"]


def test_so_does_a_model_that_keeps_the_old_graph_on_self(notebook):
    net = """\
        class Net(nn.RNNCell):
            state = None

            def forward(self, x):
                self.state = super().forward(x, self.state)
                return self.state"""
    loop = """\
        %%gradwatch
        for _ in range(3):
            opt.zero_grad()
            net(rows).sum().backward(retain_graph=True)
            opt.step()"""
    notebook.run(net=net, build="net = Net(3, 3)", optimizer=OPTIMIZER, loop=loop)
    plan = notebook.repair(("loop", "opt.step()", "opt.step(); vars(net).pop('state')"))
    assert list(plan) == ["build", "optimizer", "loop"]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_graph_that_backward_left_in_grad_is_built_again(notebook):
    notebook.run(
        build="net = nn.Linear(3, 1)",
        first="%%gradwatch\nnet(rows).square().sum().backward(create_graph=True)",
        last="%%gradwatch\ns = net.weight.grad.pow(2).sum()\nnet.zero_grad(False)\ns.backward()",
    )
    assert list(notebook.repair(("last", "(False)", "()"))) == ["first", "last"]


def test_a_name_that_was_used_again_gets_each_value_in_turn(notebook):
    notebook.run(net=NET, wide="width = 5", build="net = nn.Sequential(Net(), nn.Linear(3, width))")
    notebook.run(narrow="width = 2", last="%%gradwatch\nnet(rows)[:, :width].sum().backward()")
    assert list(notebook.repair(("net", *OUT_OF_PLACE))) == [
        "net",
        "wide",
        "build",
        "narrow",
        "last",
    ]
    assert notebook.value("net[1].out_features, width") == (5, 2)


@pytest.mark.parametrize(
    ("imported", "build"),
    [
        ("from nets import Net, load", "net = Net()"),
        ("from nets import *", "net = Net()"),
        ("from nets import load\nimport nets as n", "net = n.Net()"),
    ],
)
def test_a_file_is_reloaded_and_imported_again(notebook, imported, build):
    notebook.write(nets=f"{IMPORTS}\n{NET}\ndef load():\n    return torch.ones(4, 3)\n")
    notebook.run(names=imported, load="rows = load()", build=f"{build}\n{OPTIMIZER}", train=TRAIN)
    assert list(notebook.repair(("nets.py", *OUT_OF_PLACE))) == ["nets", "names", "build", "train"]


def test_modules_that_import_the_edited_one_are_reloaded_after_it(notebook):
    notebook.write(
        zoo____init__="from .models import make",
        zoo__models="from .parts import Net\ndef make():\n    return Net()\n",
        zoo__parts=f"{IMPORTS}\n{NET}",
        unrelated="import torch",
    )
    notebook.run(names="import unrelated\nfrom zoo import make", build=f"net = make()\n{OPTIMIZER}")
    notebook.run(train=TRAIN)
    plan = notebook.repair(("zoo/parts.py", *OUT_OF_PLACE))
    assert list(plan) == ["zoo.parts", "zoo.models", "zoo", "names", "build", "train"]


def test_a_class_that_names_itself_is_replaced_with_its_module(notebook):
    named = CALLER.replace("return y", "super(Net, self).train()\n        return y")
    notebook.write(nets=f"{IMPORTS}\n{ACTIVATE}\n{named}")
    notebook.run(names="from nets import Net", build=f"{BUILD}\n{OPTIMIZER}", train=TRAIN)
    assert list(notebook.repair(("nets.py", *OUT_OF_PLACE))) == ["nets", "names", "build", "train"]


def test_a_script_gets_no_plan():
    import torch

    with gradwatch.watch() as watcher, pytest.raises(RuntimeError):
        y = torch.ones(3, requires_grad=True).exp()
        y += 1
        y.sum().backward()
    fix = watcher.report.to_dict()["findings"][0]["fixes"][0]
    assert fix["edits"]
    assert "rerun" not in fix


def test_an_optimizer_that_only_later_cells_use_gets_the_new_model(notebook):
    notebook.run(net=NET, build=BUILD, optimizer=OPTIMIZER, other="baseline = Net()")
    notebook.run(state="from collections import OrderedDict\nstate = OrderedDict(net.state_dict())")
    notebook.run(schedule="schedule = torch.optim.lr_scheduler.StepLR(opt, 1)")
    notebook.run(check="%%gradwatch\nnet(rows).sum().backward()")
    plan = notebook.repair(("net", *OUT_OF_PLACE))
    assert [*plan] == ["net", "build", "optimizer", "schedule", "check"]
    assert plan["optimizer"] == "which builds `opt` anew"
    assert notebook.value("schedule.optimizer.param_groups[0]['params'][0] is net.layer.weight")


@pytest.mark.parametrize(
    ("change", "check"),
    [
        (
            "missing, _ = net.load_state_dict({'layer.bias': torch.ones(3)}, strict=False)",
            "net.layer.bias.sum() == 3",
        ),
        ("nn.utils.spectral_norm(net.layer)", "hasattr(net.layer, 'weight_orig')"),
        ("Net.depth = 2", "net.depth == 2"),
        (
            "def add_to(kind):\n    return lambda f: setattr(kind, f.__name__, f)\n"
            "@add_to(Net)\ndef size(self):\n    return 3",
            "net.size() == 3",
        ),
    ],
)
def test_what_a_cell_did_to_the_model_or_its_class_is_done_again(notebook, change, check):
    notebook.run(
        net=NET, build=BUILD, change=change, check="%%gradwatch\nnet(rows).sum().backward()"
    )
    notebook.repair(("net", *OUT_OF_PLACE))
    assert notebook.value(check)


def test_what_a_repeated_cell_takes_out_is_put_back_first(notebook):
    notebook.run(table="table = {'rows': rows}", net=NET)
    notebook.run(build=f"rows = table.pop('rows')\n{BUILD}\n{OPTIMIZER}", train=TRAIN)
    assert "table" in notebook.repair(("net", *OUT_OF_PLACE))


def test_the_plan_warns_of_a_cell_that_would_write_the_old_file_again(notebook):
    notebook.run(write=f"%%writefile {notebook.folder / 'model.py'}\n{IMPORTS}\n{NET}")
    importlib.invalidate_caches()
    notebook.run(build=f"from model import Net\n{BUILD}\n{OPTIMIZER}", train=TRAIN)
    assert "%%writefile" in notebook.repair(("model.py", *OUT_OF_PLACE))["model"]
