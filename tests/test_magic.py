"""The magics, through a real ipykernel."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import IPython
import pytest
from jupyter_client.manager import start_new_kernel

import gradwatch
from gradwatch.format.types import MIME_TYPE

BROKEN = "y = torch.ones(3, requires_grad=True).exp()\ny += 1\ny.sum().backward()"
HEALTHY = BROKEN.replace(".exp()", " * 2")
SILENT = BROKEN.replace("y += 1", "y.data.add_(1)")
LEFTOVERS = """(torch._C._len_torch_function_stack(), torch.autograd._engine_run_backward.__name__,
 'showtraceback' in vars(get_ipython()))"""


def uncoloured(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


@dataclass
class Reply:
    status: str
    messages: list

    def of(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    @property
    def bundles(self):
        return [content["data"] for content in self.of("display_data")]

    @property
    def reports(self):
        return [bundle[MIME_TYPE] for bundle in self.bundles if MIME_TYPE in bundle]

    @property
    def value(self):
        (result,) = self.of("execute_result")
        return result["data"]["text/plain"]

    @property
    def printed(self):
        return uncoloured("".join(content["text"] for content in self.of("stream")))

    @property
    def traceback(self):
        (error,) = self.of("error")
        return uncoloured("\n".join(error["traceback"]))

    @property
    def lines(self):
        (report,) = self.reports
        return [
            place["site"] and place["site"]["line"] for place in report["findings"][0]["places"]
        ]


class Kernel:
    def __init__(self, folder):
        self.folder = folder
        source = str(Path(gradwatch.__file__).parents[1])
        env = {**os.environ, "IPYTHONDIR": str(folder), "PYTHONPATH": source}
        self.manager, self.client = start_new_kernel(cwd=str(folder), env=env, startup_timeout=120)

    def run(self, code, on_message=None, **options):
        messages = []

        def collect(message):
            messages.append(message)
            if on_message:
                on_message(message)

        options = {"stop_on_error": False, "timeout": 120, **options}
        reply = self.client.execute_interactive(code, output_hook=collect, **options)
        self.payload = reply["content"].get("payload")
        return Reply(reply["content"]["status"], messages)

    def watch(self, code, options="", **more):
        return self.run(f"%%gradwatch {options}\n{code}", **more)


@pytest.fixture(scope="module")
def running_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    assert kernel.run("import gradwatch, sys, torch\n%load_ext gradwatch").status == "ok"
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(running_kernel):
    yield running_kernel
    running_kernel.run("%gradwatch off")
    assert running_kernel.run(LEFTOVERS).value == "(0, '_engine_run_backward', False)"


def test_failing_cell_has_a_report_then_one_plain_traceback(kernel):
    reply = kernel.watch(BROKEN)
    assert (reply.status, reply.lines) == ("error", [2, 3, 4])
    kinds = [message["msg_type"] for message in reply.messages]
    assert kinds.index("display_data") < kinds.index("error")
    assert set(reply.bundles[0]) == {MIME_TYPE, "text/html", "text/plain"}
    assert "----> 4 y.sum().backward()" in reply.traceback
    frames = re.compile(r"^File (\S+)", re.MULTILINE)
    assert frames.findall(reply.traceback) == frames.findall(kernel.run(BROKEN).traceback)


def test_healthy_cell_gets_its_graph_and_history(kernel):
    (report,) = kernel.watch(HEALTHY).reports
    assert (report["status"], report["findings"]) == ("clean", [])
    assert "AddBackward0" in [node["name"] for node in report["nodes"]]
    assert [(op["label"], op["verdict"]) for op in report["operations"]] == [
        ("add_", "nothing had saved it")
    ]


def test_watched_cell_is_an_ordinary_cell(kernel):
    code = "import asyncio\nawait asyncio.sleep(0)\nhere = %pwd\n!echo shell\nmade = 6\nmade * 7"
    reply = kernel.watch(code)
    assert (reply.status, reply.value, reply.printed.strip()) == ("ok", "42", "shell")
    assert len(reply.reports) == 1
    assert kernel.run("made, bool(here)").value == "(6, True)"
    assert kernel.watch("made;").of("execute_result") == []


@pytest.mark.parametrize(
    "start",
    ["\n\n", "%pwd\n!echo a \\\n  b\n", "import asyncio\nawait asyncio.sleep(0)\n", "# 注释\n"],
)
def test_lines_are_the_editors(kernel, start):
    skipped = start.count("\n")
    reply = kernel.watch(start + BROKEN)
    assert reply.lines == [2 + skipped, 3 + skipped, 4 + skipped]
    assert reply.reports[0]["findings"][0]["writes"][0]["site"]["code"] == "y += 1"
    assert f"-> {4 + skipped} y.sum()" in reply.traceback


def test_blank_line_above_the_magic_counts(kernel):
    reply = kernel.run(f"\n%%gradwatch\n{BROKEN}")
    assert reply.lines == [3, 4, 5]
    assert reply.reports[0]["findings"][0]["fixes"][0]["edits"][0]["line"] == 4


@pytest.mark.parametrize(
    "options", ["--loud", "--view movie", "-o 1x", "--save a.png", "--save 'a"]
)
def test_bad_option_stops_the_cell_before_it_runs(kernel, options):
    reply = kernel.watch("print('ran')", options)
    assert reply.status == "error"
    assert "usage: %%gradwatch" in reply.printed
    assert "ran\n" not in reply.printed


@pytest.mark.parametrize("code", ["x = 1\nx = (", "if 1:\n    x = 1\n  x = 2"])
def test_syntax_error_has_the_right_line(kernel, code):
    reply = kernel.watch(code)
    assert f"{code.count(chr(10)) + 2}" in reply.traceback.splitlines()[0]


def test_unrelated_exception_still_gives_a_report(kernel):
    reply = kernel.watch(f"{HEALTHY}\n1 / 0")
    assert "ZeroDivisionError" in reply.traceback
    assert reply.reports[0]["findings"] == []


@pytest.mark.parametrize("wait", ["time.sleep(0.01)", "await asyncio.sleep(0.01)"])
def test_interrupt(kernel, wait):
    def interrupt(message):
        if message["msg_type"] == "stream":
            kernel.manager.interrupt_kernel()

    loop = f"while True:\n    torch.ones(1).exp()\n    {wait}"
    code = f"import asyncio, time\nprint('go', flush=True)\n{loop}"
    assert kernel.watch(code, on_message=interrupt).status == "error"


def test_output_quiet_save_and_views(kernel):
    reply = kernel.watch(HEALTHY, "-o kept --quiet --save 'my run.gradwatch.json'")
    assert reply.bundles == []
    assert kernel.run("kept is gradwatch.last(), kept.status").value == "(True, 'clean')"
    assert gradwatch.load(kernel.folder / "my run.gradwatch.json").status == "clean"
    assert len(kernel.watch(BROKEN, "--quiet").reports) == 1
    (text,) = kernel.watch(BROKEN, "--view text").bundles
    assert list(text) == ["text/plain"]
    assert "y += 1" in text["text/plain"]
    assert set(kernel.watch(BROKEN, "--view static").bundles[0]) == {"text/html", "text/plain"}


def test_widget_is_picked_where_extensions_do_not_load(kernel):
    widget = "application/vnd.jupyter.widget-view+json"
    assert widget in kernel.watch(HEALTHY, "--view widget").bundles[0]
    kernel.run("__vsc_ipynb_file__ = 'a.ipynb'")
    reply = kernel.watch(HEALTHY)
    kernel.run("del __vsc_ipynb_file__")
    assert widget in reply.bundles[0]


def test_a_quiz_in_a_widget_saves_no_answer_beside_it(kernel):
    (told,) = kernel.watch(BROKEN, "--view widget").bundles
    (asked,) = kernel.watch(BROKEN, "--view widget --quiz").bundles
    assert "y = y + 1" in told["text/plain"]
    assert "y = y + 1" not in str(asked)


@pytest.mark.parametrize("host", ["colab", "kaggle"])
def test_colab_is_known_by_its_shell_and_keeps_static_forms_beside_the_widget(kernel, host):
    kernel.run(f"""shell_class = type(get_ipython())
sys.modules["google.colab"] = type(sys)("google.colab")
if {host == "colab"}:
    home = dict(__module__="google.colab._shell")
    get_ipython().__class__ = type("Shell", (shell_class,), home)""")
    (bundle,) = kernel.watch(BROKEN).bundles
    kernel.run("get_ipython().__class__ = shell_class; del sys.modules['google.colab']")
    assert ("application/vnd.jupyter.widget-view+json" in bundle) == (host == "colab")
    assert "y += 1" in bundle["text/html"]
    assert "y = y + 1" in bundle["text/plain"]


def test_values_are_kept_only_when_asked_for(kernel):
    assert "2.718" not in str(kernel.watch(BROKEN).reports)
    saved = kernel.watch(BROKEN, "--values").reports[0]["findings"][0]["saved"]
    assert (saved["values"], saved["found_values"]) == (
        "[2.718, 2.718, 2.718]",
        "[3.718, 3.718, 3.718]",
    )


def test_help_and_reloading(kernel):
    for _ in range(2):
        assert kernel.run("%reload_ext gradwatch").status == "ok"
    kernel.run("%%gradwatch?")
    assert "--break" in kernel.payload[0]["data"]["text/plain"]
    assert kernel.watch(BROKEN).lines == [2, 3, 4]
    kernel.run("%unload_ext gradwatch")
    assert "not found" in kernel.watch("1").printed
    kernel.run("%load_ext gradwatch")


def test_direct_call_and_enclosing_magics(kernel):
    reply = kernel.run(
        f"get_ipython().run_cell_magic('gradwatch', '', {BROKEN!r})\nprint('went on')"
    )
    assert (reply.status, reply.lines, reply.printed) == ("error", [2, 3, 4], "")
    assert sum(bool(error["traceback"]) for error in reply.of("error")) == 1
    assert kernel.run(f"%%capture\n%%gradwatch\n{HEALTHY}").status == "ok"
    assert kernel.watch(HEALTHY, silent=True).status == "ok"


def test_nested_run_does_not_end_the_watch(kernel):
    assert kernel.watch(
        f"get_ipython().run_cell('pass'); get_ipython().run_cell('')\n{BROKEN}"
    ).lines == [3, 4, 5]


@pytest.mark.parametrize("first", ["%%gradwatch\n%%time", "%%time\n%%gradwatch"])
def test_timed_cell_keeps_its_lines(kernel, first):
    assert kernel.run(f"{first}\n{BROKEN}").lines == [3, 4, 5]


def test_break_lands_on_the_write(kernel):
    reply = kernel.watch(f"{BROKEN}", "--break")
    assert "StaleWriteError: `y += 1` overwrote `y`" in reply.traceback
    assert reply.reports[0]["status"] == "stopped"
    innermost = "import traceback; traceback.extract_tb(sys.last_traceback)[-1].line"
    assert kernel.run(innermost).value == "'y += 1'"


def test_break_lets_a_training_loop_pass_but_not_a_retained_graph(kernel):
    loop = """from torch import nn
net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU(True))
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad(set_to_none=False)
    loss = net(torch.randn(4, 2)).sum() + net(torch.randn(4, 2)).sum()
    loss.backward({})
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
    opt.step()"""
    assert kernel.watch(loop.format(""), "--break").status == "ok"
    assert (
        "`opt.step()` changed"
        in kernel.watch(loop.format("retain_graph=True"), "--break").traceback
    )


def test_bare_magic_explains_the_last_failure_without_running_it(kernel):
    kernel.run(f"print('ran')\n{BROKEN.replace('y', 'unwatched')}")
    reply = kernel.run("%gradwatch")
    (report,) = reply.reports
    finding = report["findings"][0]
    assert (finding["node"]["name"], reply.lines, reply.printed) == (
        "ExpBackward0",
        [None, None, 4],
        "",
    )
    assert report["nodes"][finding["node"]["id"]]["name"] == "ExpBackward0"
    assert "%%gradwatch" in report["notices"][0]
    if kernel.run("hasattr(torch._C._autograd.SavedTensor, 'data')").value == "True":
        assert "`unwatched`" in finding["headline"]


def test_bare_magic_after_other_errors(kernel):
    kernel.run("1 / 0")
    assert "nothing to explain" in kernel.run("%gradwatch").printed
    kernel.run("w = torch.ones(1, requires_grad=True)\nw += 1")
    finding = kernel.run("%gradwatch").reports[0]["findings"][0]
    assert (finding["cause"], finding["writes"][0]["site"]["code"]) == ("leaf_written", "w += 1")
    kernel.watch(BROKEN)
    assert kernel.run("%gradwatch").lines == [2, 3, 4]
    assert "takes on, off or nothing" in kernel.run("%gradwatch maybe").printed


def test_bare_magic_finds_the_error_behind_usage_errors(kernel):
    kernel.run("%unload_ext gradwatch")
    kernel.run(BROKEN)
    assert "not found" in kernel.run("%gradwatch").printed
    kernel.run("%load_ext gradwatch")
    assert kernel.run("%gradwatch").lines == [None, None, 3]
    kernel.watch(BROKEN)
    kernel.watch(BROKEN, "--loud")
    assert kernel.run("%gradwatch").lines == [2, 3, 4]
    kernel.run("1 / 0")
    kernel.run("%gradwatch maybe")
    assert "ZeroDivisionError" in kernel.run("%gradwatch").printed


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("h = w.exp(); h += 1; return h", "The result of `exp` was"),
        ("h = w * 2; out = h.sin(); h += 1; return out", "The input of `sin` with shape [3] was"),
    ],
)
def test_bare_magic_describes_a_tensor_whose_variable_is_gone(kernel, body, name):
    kernel.run(f"def f(w): {body}\nf(torch.ones(3, requires_grad=True)).sum().backward()")
    assert kernel.run("%gradwatch").reports[0]["headline"].startswith(name)


def test_reloading_keeps_watching_every_cell_but_unloading_does_not(kernel):
    kernel.run("%gradwatch on")
    kernel.run("%reload_ext gradwatch")
    assert kernel.run(BROKEN).lines == [1, 2, 3]
    kernel.run("%unload_ext gradwatch")
    kernel.run("%load_ext gradwatch")
    assert kernel.run(BROKEN).reports == []


def test_traceback_shows_the_magic_as_typed(kernel):
    traceback = kernel.watch("1 / 0", "--values").traceback
    assert "1 # %%gradwatch --values\n----> 2 1 / 0" in traceback
    assert "_gradwatch_start" not in traceback


@pytest.mark.skipif(IPython.version_info < (8,), reason="it keeps no map of cells to count on")
def test_a_cell_does_not_go_through_the_earlier_cells(kernel):
    kernel.run("""%gradwatch on
walks = []
class Counting(dict): pass
for method in ("__iter__", "items", "keys", "values", "copy"):
    setattr(Counting, method, lambda self, m=method: walks.append(m) or getattr(dict, m)(self))
compiler = get_ipython().compile
compiler._filename_map = Counting(compiler._filename_map)""")
    kernel.run("%reload_ext gradwatch")
    assert kernel.run("bool(walks)").value == "True"  # loading reads the history, once
    kernel.run("walks.clear()")
    assert kernel.run(BROKEN).lines == [1, 2, 3]
    assert kernel.run("walks").value == "[]"


def test_the_body_of_an_enclosing_magic_is_part_of_its_cell(kernel):
    text = f"%%capture --no-display\n\n%%gradwatch\n{BROKEN}"
    reply = kernel.run(text)
    assert reply.lines == [4, 5, 6]
    assert reply.reports[0]["sources"][0]["text"] == text


def test_always_on_connects_ordinary_cells_and_speaks_only_on_an_alarm(kernel):
    kernel.run("%gradwatch on")
    *quiet, last = [kernel.run(f"\n{line}") for line in BROKEN.split("\n")]
    assert [reply.bundles for reply in quiet] == [[], []]
    report = last.reports[0]
    sites = [place["site"] for place in report["findings"][0]["places"]]
    assert [(site["line"], site["code"]) for site in sites] == [
        (2, line) for line in BROKEN.split("\n")
    ]
    assert len({report["sources"][site["source"]]["label"] for site in sites}) == 3
    assert kernel.run("gradwatch.last().status").value == "'error'"
    assert len(kernel.watch(BROKEN).reports) == 1
    kernel.run("%gradwatch off")
    assert kernel.run(BROKEN).bundles == []


def test_first_silent_alarm_shows_while_the_cell_runs(kernel):
    reply = kernel.watch(f"{SILENT}\nprint('hours later', flush=True)")
    kinds = [message["msg_type"] for message in reply.messages]
    assert kinds.index("display_data") < kinds.index("stream")
    assert "y.data.add_(1)" in reply.bundles[0]["text/plain"]
    assert [report["status"] for report in reply.reports] == ["silent"]
    assert reply.of("update_display_data")[0]["data"] == {"text/plain": ""}


NOISY = """\
import logging, warnings
from IPython.display import HTML, display
print("to stdout")
warnings.warn("to stderr")
logging.getLogger("made_earlier").error("logged")
display(HTML("<b>shown</b>"))
"""


def test_a_quiz_sends_the_same_question_whatever_the_outcome(kernel):
    kernel.run(
        "import logging\nlogging.getLogger('made_earlier').addHandler(logging.StreamHandler())"
    )
    questions = set()
    for answer, program in {"fine": HEALTHY, "error": BROKEN, "silent": SILENT}.items():
        reply = kernel.watch(f"{NOISY}{program}\n6 * 7", "--quiz -o asked --save quiz.html")
        kinds = [message["msg_type"] for message in reply.messages]
        assert (reply.status, kinds) == (
            "ok",
            ["status", "execute_input", "display_data", "status"],
        )
        assert set(reply.bundles[0]) == {MIME_TYPE, "text/plain"}
        page = (kernel.folder / "quiz.html").read_text(encoding="utf-8")
        widget = kernel.run("print(repr(gradwatch.last().widget()))").printed
        questions.add((reply.bundles[0]["text/plain"], page.partition("<script")[0], widget))

        quiz = reply.reports[0]["quiz"]
        assert quiz["answer"] == answer
        guilty = [line["site"]["code"] for line in quiz["lines"] if line["guilty"]]
        assert guilty == ([] if answer == "fine" else [program.split("\n")[1]])
        assert len(quiz["lines"]) == 10
        *earlier, last = [output["text"] for output in quiz["outputs"]]
        assert all(text in "".join(earlier) for text in ("to stdout", "logged", "HTML"))
        assert "modified by an inplace" in last if answer == "error" else last == "42"
        assert kernel.run("asked.to_dict() == gradwatch.last().to_dict()").value == "True"
    assert len(questions) == 1


def test_a_quiz_that_a_typo_stopped_is_an_ordinary_failing_cell(kernel):
    reply = kernel.watch(f"print('so far')\n{HEALTHY}\nprnt(y)", "--quiz")
    assert (reply.status, "quiz" in reply.reports[0]) == ("error", False)
    assert "NameError" in reply.traceback
    assert "so far" in reply.printed and "makes no quiz" in reply.printed


def test_a_fault_that_is_let_off_makes_no_quiz(kernel):
    ignored = SILENT.replace("add_(1)", "add_(1)  # gradwatch: ignore")
    for program, options in (ignored, "--quiz"), (BROKEN, "--quiz --keep-going"):
        reply = kernel.watch(program, options)
        assert "quiz" not in reply.reports[0] and "makes no quiz" in reply.printed


@pytest.mark.parametrize("option", ["--quiet", "--break", "--view text", "--view static"])
def test_a_quiz_refuses_an_option_that_gives_the_answer_away(kernel, option):
    reply = kernel.watch(BROKEN, f"--quiz {option}")
    assert (reply.status, reply.bundles) == ("error", [])
    assert f"cannot go with {option}" in reply.printed


def quiz_lines(kernel, program):
    quiz = kernel.watch(program, "--quiz").reports[0]["quiz"]
    return quiz, {line["site"]["code"].strip(): line for line in quiz["lines"]}


def test_a_quiz_grades_a_statement_as_a_whole(kernel):
    quiz, lines = quiz_lines(kernel, BROKEN.replace("y += 1", "y.add_(\n    1,\n)"))
    assert [code for code, line in lines.items() if line["guilty"]] == ["y.add_(", "1,", ")"]
    assert "add_(`" not in quiz["feedback"]["error"]


def test_a_quiz_does_not_clear_the_line_that_the_fix_edits(kernel):
    built = "relu = torch.nn.ReLU(inplace=True)"
    _, lines = quiz_lines(kernel, BROKEN.replace("y += 1", f"{built}\ny = relu(y)"))
    assert "has a part in this" in lines[built]["why"]


def test_a_lost_gradient_makes_no_quiz(kernel):
    reply = kernel.watch(
        "trunk, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)\n"
        "head(trunk(torch.ones(2)).detach()).backward()\n"
        "torch.optim.SGD([*trunk.parameters(), *head.parameters()]).step()",
        "--quiz",
    )
    assert "quiz" not in reply.reports[0] and "makes no quiz" in reply.printed
