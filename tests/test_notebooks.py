"""Runs each notebook in a real kernel, and checks what its text claims."""

import ast
import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from gradwatch.format.files import validate
from gradwatch.format.types import MIME_TYPE
from used_kernel import FORGET

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("matplotlib")

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(p for p in FOLDER.rglob("*.ipynb") if ".ipynb_checkpoints" not in p.parts)
MAX_BYTES = 300_000
LOCAL_PATH = re.compile(r"ipykernel_\d|site-packages|[\s\"'>m]/(home|root|tmp|usr|work|Users)/")
IN_PLACE_ERROR = "modified by an inplace operation"
EXERCISES = ["predictions", "attention", "tour", "actor-critic", "falling-ball"]
EXACT = 1e-5  # a relative error that rounding explains
UNDO_SETTINGS = """\
%xmode Context
import sys, torch
torch.set_default_dtype(torch.float32)
for name in ("checks", "support", "support.anomaly", "support.gradients"):
    sys.modules.pop(name, None)"""


def read(path):
    return nbformat.read(path, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def is_meant_to_fail(cell):
    return "raises-exception" in cell.metadata.get("tags", [])


def errors(cell):
    return [output.evalue for output in cell.outputs if output.output_type == "error"]


def shown(cell, mime_type):
    return [out.data[mime_type] for out in cell.outputs if mime_type in out.get("data", {})]


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


class Run:
    """A notebook that has run from top to bottom, with its kernel still alive."""

    def __init__(self, client):
        self._client = client
        self.cells = {cell.id: cell for cell in code_cells(client.nb)}

    def execute(self, source):
        cells = self._client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source))
        return self._client.execute_cell(cells[-1], len(cells) - 1)

    def value(self, expression):
        return ast.literal_eval(printed(self.execute(f"print(repr(({expression})))")))

    def printed(self, cell_id):
        return printed(self.cells[cell_id])

    def report(self, cell_id):
        (report,) = shown(self.cells[cell_id], MIME_TYPE)
        return report

    def finding(self, cell_id):
        return self.report(cell_id)["findings"][0]

    def story(self, cell_id):
        """The kind and node of the first finding, and the code that saved and that wrote."""
        finding = self.finding(cell_id)
        write = finding["writes"][0]
        sites = finding["saved"]["site"], write["site"] or write["between"][0]
        return finding["kind"], finding["node"]["name"], *(s["code"].strip() for s in sites)

    def apply(self, cell_id, rank=0):
        """Runs the cell that one of the report's fixes edits, with the edits made."""
        edits = self.finding(cell_id)["fixes"][rank]["edits"]
        (source,) = {edit["source"] for edit in edits}
        lines = self.report(cell_id)["sources"][source]["text"].split("\n")
        for edit in sorted(edits, key=lambda edit: -edit["line"]):
            first = edit["line"] - 1
            lines[first : first + edit["old"].count("\n") + 1] = edit["new"].splitlines()
        self.execute("\n".join(lines))

    def error_after(self, code, gradient, truth="truth"):
        self.execute(code)
        return self.value(f"relative_error(gradient_of({gradient}), {truth})")

    def last_status(self):
        return self.value("__import__('gradwatch').last().status")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    client = nbclient.NotebookClient(nbformat.v4.new_notebook())
    home = tmp_path_factory.mktemp("ipython")
    with client.setup_kernel(env={**os.environ, "OMP_NUM_THREADS": "1", "IPYTHONDIR": str(home)}):
        yield client


@pytest.fixture
def run_all(client):
    @contextmanager
    def run_all(name):
        path = FOLDER / f"{name}.ipynb"
        Run(client).execute(f"import os; os.chdir({str(path.parent)!r})\n{FORGET}")
        client.nb = notebook = read(path)
        try:
            for index, cell in enumerate(notebook.cells):
                client.execute_cell(cell, index)  # raises if a cell with no tag fails
            for cell in filter(is_meant_to_fail, notebook.cells):
                (message,) = errors(cell)
                assert ("a second time" if cell.id == "freed" else IN_PLACE_ERROR) in message
            yield Run(client)
        finally:
            Run(client).execute(UNDO_SETTINGS)

    return run_all


def test_getting_started(run_all):
    with run_all("01-getting-started") as run:
        saved = "hidden = torch.relu(layer(x))"
        assert run.story("watched") == ("error", "ReluBackward0", saved, "hidden += x")
        finding = run.finding("watched")
        assert (finding["saved"]["version"], finding["writes"][0]["after"]) == (0, 1)
        (edit,) = finding["fixes"][0]["edits"]
        assert edit["new"].strip() in run.cells["fixed"].source.splitlines()
        assert run.report("fixed")["status"] == "clean"

        run.execute("head.zero_grad()")
        with pytest.raises(nbclient.exceptions.CellExecutionError, match=IN_PLACE_ERROR):
            run.execute(run.cells["unwatched"].source)
        assert run.value("head.weight.grad is not None")
        (report,) = shown(run.execute("%gradwatch"), MIME_TYPE)
        assert report["findings"][0]["node"]["name"] == "ReluBackward0"


def test_saved_tensors_and_versions(run_all):
    with run_all("02-saved-tensors-and-versions") as run:
        assert "same memory: True" in run.printed("saved")
        assert re.findall(r"(\d)\n", run.printed("versions")) == ["0", "1", "2", "3", "0"]
        assert run.story("exp-result") == ("error", "ExpBackward0", "y = x.exp()", "y += 1")
        assert run.report("sin-result")["status"] == "clean"
        assert run.story("view") == (
            "error",
            "SinBackward0",
            "loss = front.sin().sum()",
            "h[2] = 0",
        )

        failing = "[name for name, op in operations.items() if outcome(op, {!r}) == 'ERROR']".format
        assert run.value(failing("input")) == ["h * h", "h.sin()", "h.log()", "h.norm()"]
        saves_result = ["h.exp()", "h.relu()", "h.sigmoid()", "h.softmax(0)", "h.norm()"]
        assert run.value(failing("result")) == saves_result

        detached, no_grad, data, clone = run.value(
            "[g if isinstance(g, str) else g.tolist() for g in gradients.values()]"
        )
        assert detached == no_grad == "ERROR"
        assert data == pytest.approx([2, 3.72, 8.39], abs=0.005)
        assert clone == pytest.approx([1, 2.72, 7.39], abs=0.005)


def test_buffer_filled_after_use(run_all):
    with run_all("03-buffer-filled-after-use") as run:
        saved, write = "first = context(known)", "known[..., ::2, ::2] = images[..., ::2, ::2]"
        assert run.story("watched") == ("error", "ConvolutionBackward0", saved, write)
        assert [write["after"] for write in run.finding("watched")["writes"]] == [1, 2]
        assert saved in run.printed("anomaly")
        assert write not in run.printed("anomaly")
        assert run.last_status() == "clean"

        error, training, decoding = run.value("error, training, decoding")
        assert error["with_a_copy"] < EXACT
        assert min(error["through_data"], error["filled_early"]) > 0.2
        assert decoding["through_data"] > 1.02 * decoding["with_a_copy"]
        assert training["filled_early"] < 0.5 * training["with_a_copy"]
        assert decoding["filled_early"] > 0.98 * decoding["with_a_copy"]
        assert decoding["with_a_copy"] == pytest.approx(training["with_a_copy"])

        for rank in (0, 1):
            run.apply("watched", rank)
            assert run.error_after("m = new_model(); codec_loss(m).backward()", "m") < EXACT


def test_old_loss_after_inner_step(run_all):
    with run_all("04-old-loss-after-inner-step") as run:
        saved, write = "home_loss = F.cross_entropy(net(home), home_labels)", "scaler.step(inner)"
        assert run.story("watched") == ("error", "NativeLayerNormBackward0", saved, write)
        assert "NativeLayerNormBackward0" in run.printed("anomaly")
        assert "AddmmBackward0" in run.printed("without-layer-norm")
        assert run.last_status() == "clean"

        error, accuracy = run.value("error, accuracy")
        assert error["early_round"] < EXACT
        assert error["detached_round"] > 0.3
        assert accuracy["early_round"] - accuracy["detached_round"] > 0.05

        with pytest.raises(nbclient.exceptions.CellExecutionError, match=IN_PLACE_ERROR):
            run.execute(
                "net, *rest = fresh_start()\n"
                "net[3].register_forward_pre_hook(lambda layer, inputs: inputs[0].clone())\n"
                "meta_round(net, *rest)"
            )

        one_round = "net, *rest = fresh_start(); meta_round(net, *rest)"
        run.apply("watched")
        assert run.error_after(one_round, "net") < EXACT
        run.apply("watched", 1)
        assert run.error_after(one_round, "net") > 100 * EXACT


def test_gan_step_order(run_all):
    with run_all("05-gan-step-order") as run:
        saved = "fake_score = judge(generator(noise))"
        assert run.story("watched") == ("error", "AddmmBackward0", saved, "judge_opt.step()")
        assert saved in run.printed("anomaly")
        assert run.last_status() == "clean"

        error, miss = run.value("error, miss")
        assert max(error["score_again"], error["with_inputs"]) < EXACT
        assert error["steps_last"] > 0.5
        assert max(miss["score_again"], miss["with_inputs"]) < 1.5
        assert miss["steps_last"] > 2.5
        assert shown(run.cells["training"], "image/png")

        run.execute("%%gradwatch\nsteps_last(real, noise)")
        assert run.last_status() == "clean"

        start = "generator, judge, generator_opt, judge_opt = fresh_start()"
        for rank, twin in enumerate(["score_again", "with_inputs"]):
            run.execute(f"{start}; {twin}(real, noise); truth = gradient_of(generator)")
            run.apply("watched", rank)
            assert run.error_after(f"{start}; shared_score(real, noise)", "generator") < EXACT


def test_two_losses_one_forward(run_all):
    with run_all("06-two-losses-one-forward") as run:
        saved = "forces = head(trunk(load))"
        assert run.story("watched") == ("error", "AddmmBackward0", saved, "opt.step()")
        assert saved in run.printed("anomaly")
        assert run.last_status() == "clean"
        assert run.value("[name for name in verdicts if verdicts[name] != 'fine']") == [
            "opt.step()"
        ]

        error, net_force = run.value("error, net_force")
        assert error["forward_again"] < EXACT
        assert error["detached"] == pytest.approx(1)
        assert net_force["detached"] == pytest.approx(3 * 0.3, abs=0.05)
        assert net_force["forward_again"] < 0.2

        run.apply("watched")
        one_round = "trunk, head, opt = fresh_start(); shared_forward(trunk, head, opt)"
        assert run.error_after(one_round, "head") < EXACT


def test_codes_keep_their_graph(run_all):
    with run_all("07-codes-keep-their-graph") as run:
        saved = "codes = stage.encoder(rows)"
        assert run.story("watched") == ("error", "AddmmBackward0", saved, "opt.step()")
        assert run.finding("watched")["cause"] == "graph_carried_over"
        assert saved in run.printed("anomaly")
        assert "first_codes = pretrain(first" in run.printed("anomaly")
        assert run.last_status() == "clean"

        error, work, second_error = run.value("error, work, second_error")
        assert max(error["detached"], second_error) < EXACT
        assert error["retained"] > 100
        assert round(work["retained"] / work["detached"]) == 5
        pairs = "zip(*(stage.parameters() for stage in trained.values()))"
        assert run.value(f"all(torch.allclose(a, b) for a, b in {pairs})")

        (edit,) = run.finding("watched")["fixes"][0]["edits"]
        assert edit["new"].strip() == "return codes.detach()"


def test_silent_bugs(run_all):
    with run_all("08-silent-bugs") as run:
        assert not any(errors(cell) for cell in run.cells.values())
        saved, write = "chance = logits.sigmoid()", "votes = chance.data.round_()"
        assert run.story("data") == ("silent", "SigmoidBackward0", saved, write)
        assert run.value("logits.grad.tolist()") == [0, 0, 0]
        assert run.value("bool(data_truth.all())")
        run.apply("data")
        assert run.value("torch.allclose(logits.grad, data_truth)")

        kind, _, saved, write = run.story("numpy")
        assert (kind, saved) == ("silent", "prediction = model(observation)")
        assert write.startswith("self.reading[:] =")
        assert run.value("shared_loss.item() == copied_loss.item()")
        assert not run.value("torch.allclose(shared.weight.grad, copied.weight.grad, rtol=0.1)")
        wrong, right = run.value("wrong_losses, right_losses")
        assert sum(right[-20:]) < sum(right[:20]) / 1000
        assert sum(wrong[-20:]) > sum(wrong[:20]) / 2
        assert shown(run.cells["training"], "image/png")
        assert "observation.clone()" in run.finding("numpy")["fixes"][0]["edits"][0]["new"]

        kind, _, _, write = run.story("fused")
        assert (kind, write) == ("silent", "critic_opt.step()")
        agrees = "torch.allclose(actor.weight.grad, true_gradient({}), rtol=0.01)".format
        assert run.value(agrees("actor, critic"))
        run.execute(run.cells["fused"].source)
        for networks in ("actor, critic", "*fresh_start()[:2]"):
            assert not run.value(agrees(networks))
        run.apply("fused")
        assert run.value(agrees("actor, critic"))


def test_how_wrong_and_what_was_lost(run_all):
    with run_all("09-how-wrong-and-what-was-lost") as run:
        assert run.finding("size")["gradient_error"] == pytest.approx(run.value("error"), rel=1e-3)
        assert "hidden *= 2" in shown(run.cells["rescue"], "text/plain")[-1]
        rescued, detached, right = run.value("*final_loss.values(), right_loss")
        assert rescued == pytest.approx(right)
        assert detached > 3 * right
        assert run.finding("lost")["kind"] == "unreached"
        assert "`model.trunk.weight` and `model.trunk.bias`" in run.report("lost")["headline"]
        assert run.finding("nan")["node"]["name"] == "SqrtBackward0"


def test_lesson_demos_have_the_answers_that_they_give(run_all):
    with run_all("lesson/demos") as run:
        votes = {"fine": "A", "error": "B", "silent": "C"}
        demos = ["add", "exp", "square", "alias", "step", "data"]
        answers = [votes[run.report(demo)["quiz"]["answer"]] for demo in demos]
        assert [len(run.cells[demo].outputs) for demo in demos] == [1] * 6
        assert run.value("x.grad.tolist()") == pytest.approx([3.72, 8.39, 21.09], abs=0.005)

    text = "\n".join(cell.source for cell in read(FOLDER / "lesson/demos.ipynb").cells)
    assert re.findall(r"</summary>\s+\*\*([ABC])\.", text) == answers
    notes = (FOLDER / "lesson/teacher-notes.md").read_text(encoding="utf-8")
    assert re.findall(r"\| ([ABC]) \|", notes) == answers


def test_lesson_exercises_start_unsolved_and_refuse_wrong_fixes(run_all):
    blank = 'a: "?", b: "?", c: "?", d: "?", e: "?"'
    four_right = 'a: "error", b: "fine", c: "error", d: "fine"'
    step = "    critic_opt.step()\n"
    wrong_fixes = [
        ("predictions", blank, f'{four_right}, e: "fine"', "again about e:"),
        ("predictions", blank, four_right, '"error" for e.'),
        ("predictions", blank, "", "for a, b, c, d, e."),
        ("predictions", '"?"', '"error"', "again about b, d:"),
        ("attention", "shares[0]", "shares.data[0]", "the gradient is"),
        ("attention", "shares[0]", "shares.detach()[0]", "in-place error"),
        ("attention", "shares[0] = 0", "with torch.no_grad(): shares[0] = 0", "in-place error"),
        ("attention", "shares[0] = 0", "shares.clone()[0] = 0", "the output is"),
        ("attention", "output.backward()", "pass", "The gradient is None"),
        ("attention", "scores.softmax", "score.softmax", "NameError"),
        ("tour", "(visited,", "(visited.detach(),", "in-place error"),
        ("tour", "(visited,", "(visited.data,", "the gradient is"),
        ("tour", "visited[city]", "visited.data[city]", "the gradient is"),
        ("tour", "visited[city] = True", "pass", "the loss is"),
        ("tour", "backward()", "backward(retain_graph=True)", "in-place error"),
        ("actor-critic", "(critic * ", "(critic.clone() * ", "[1.2], not [1.26]"),
        ("actor-critic", "(critic * ", "(critic.data * ", "loss is [-2.0], not [-2.6]"),
        ("actor-critic", "(critic * ", "(critic.detach() * ", "in-place error"),
        ("actor-critic", step, "    critic.data -= 0.1 * critic.grad\n", "loss is [-2.0]"),
        ("actor-critic", step, "", "critic after its step"),
        ("actor-critic", "backward()", "backward(retain_graph=True)", "in-place error"),
        ("falling-ball", "state += ", "state = state + ", "caller's state"),
        ("falling-ball", "total = 0", "total, state = 0, state.copy()", "caller's state"),
        ("falling-ball", "numpy(state)", "numpy(state).detach()", "the gradient is"),
        ("falling-ball", "from_numpy", "as_tensor", "the gradient is"),
    ]
    with run_all("lesson/exercises") as run:
        for exercise in EXERCISES:
            assert run.printed(exercise).startswith("✗")
        for exercise, old, new, complaint in wrong_fixes:
            assert complaint in printed(run.execute(run.cells[exercise].source.replace(old, new)))

        # The sheet tells students to watch these cells, although the check catches the error.
        for exercise, status in zip(EXERCISES[1:], ["error"] * 3 + ["silent"], strict=True):
            (report,) = shown(run.execute(f"%%gradwatch\n{run.cells[exercise].source}"), MIME_TYPE)
            assert report["status"] == status


def test_lesson_solutions_pass_their_checks(run_all):
    with run_all("lesson/solutions") as run:
        assert [run.printed(exercise) for exercise in EXERCISES] == ["✓ Solved.\n"] * 5


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
class TestStoredCopy:
    def test_holds_the_outputs_of_one_run(self, path):
        cells = code_cells(read(path))
        assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
        for cell in cells:
            assert bool(errors(cell)) == is_meant_to_fail(cell)
            assert not any(output.get("name") == "stderr" for output in cell.outputs)
            assert "execution" not in cell.metadata
            if cell.source.startswith("%%gradwatch --view text"):
                assert shown(cell, "text/plain")
            elif cell.source.startswith("%%gradwatch --quiz"):
                (report,) = shown(cell, MIME_TYPE)
                validate(report)
                assert "quiz" in report
            elif cell.source.startswith("%%gradwatch"):
                (report,), (page,) = shown(cell, MIME_TYPE), shown(cell, "text/html")
                validate(report)
                assert "<img" in page

    def test_is_small_and_has_no_local_path(self, path):
        assert path.stat().st_size < MAX_BYTES
        assert not LOCAL_PATH.search(path.read_text(encoding="utf-8"))

    def test_is_in_the_index(self, path):
        index = (FOLDER / "README.md").read_text(encoding="utf-8")
        assert f"({path.relative_to(FOLDER).as_posix()})" in index


def test_links_lead_to_files():
    texts = {path: path.read_text(encoding="utf-8") for path in FOLDER.rglob("*.md")}
    for path in NOTEBOOKS:
        texts[path] = "\n".join(c.source for c in read(path).cells if c.cell_type == "markdown")
    targets = [
        path.parent / link
        for path, text in texts.items()
        for link in re.findall(r"\]\((.+?)\)", text)
    ]
    assert targets
    assert [target for target in targets if not target.exists()] == []
