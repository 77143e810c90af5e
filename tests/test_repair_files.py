"""What `gradwatch --fix` and `--diff` do to files, with git and patch as the oracles."""

import codecs
import os
import py_compile
import shutil
import subprocess
from pathlib import Path

import pytest

from gradwatch.errors import GradwatchError
from gradwatch.hosts.cli.repair import patch, writing
from gradwatch.hosts.cli.repair.draft import Draft, Edit, UnusableEdit
from repairing import Project

BUG = "x = torch.randn(3, requires_grad=True)\ny = x.exp()\ny += 1\ny.sum().backward()\n"
FORMS = {
    "plain": str.encode,
    "no last line end": lambda text: text.rstrip().encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "crlf, no last line end": lambda text: text.rstrip().replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("\n", "\r\n", 1).encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "latin-1": lambda text: text.replace("# first", "# coding: latin-1").encode("latin-1"),
    "gbk": lambda text: text.replace("# first", "# coding: gbk").encode("gbk"),
}
TOOLS = [["git", "apply"], ["patch", "-p1", "-i"]]


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    return Project(tmp_path, monkeypatch, capsys)


def apply(tool, patch_path, folder):
    if not shutil.which(tool[0]):
        pytest.skip(f"{tool[0]} is not installed")
    subprocess.run([*tool, patch_path], cwd=folder, check=True, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool[0])
@pytest.mark.parametrize("form", FORMS)
def test_edits_keep_a_files_form_and_their_patch_applies(project, form, tool):
    path = project.folder.resolve() / "my 模型" / "net one.py"
    path.parent.mkdir()
    old = FORMS[form]("# first\n\f\na = 'é'\nb = 2\nc = 3\nd = 4\n")
    edits = [(3, "a = 'é'", "a = 'é' * 2"), (4, "b = 2", ""), (6, "d = 4", "d = 4\ne = 'é'")]
    draft = Draft().edited([Edit(path, "", *edit) for edit in edits], {path: old})
    new = FORMS[form]("# first\n\f\na = 'é' * 2\nc = 3\nd = 4\ne = 'é'\n")
    assert draft.contents == {path: new}
    assert [draft.origin(path, line) for line in (3, 4, 5, 6)] == [3, 5, 6, 6]
    assert "+e = 'é'" in patch.as_text(draft.contents, {path: old})
    path.write_bytes(old)
    Path("fix.patch").write_bytes(patch.as_patch(draft.contents, {path: old}))
    apply(tool, "fix.patch", project.folder)
    assert path.read_bytes() == new


@pytest.mark.parametrize("form", ["crlf, no last line end", "cr", "bom", "gbk"])
def test_a_script_is_repaired_in_its_own_form(project, form):
    text = "# first\nimport torch\n" + BUG.replace("y += 1", "é = 1; y += é  # é")
    project.script.write_bytes(FORMS[form](text))
    assert project.fix().status == 0
    assert project.script.read_bytes() == FORMS[form](text.replace("y += ", "y = y + "))


@pytest.mark.parametrize(
    ("name", "line", "new", "reason"),
    [
        ("train.py", 1, "a = 2", "not the line"),
        ("train.py", 2, "a = '数'", "cannot be written in iso-8859-1"),
        ("other.py", 2, "a = 2", "not loaded by `import`"),
        (os.__file__, 2, "a = 2", "installed code"),
    ],
)
def test_an_edit_that_cannot_be_made_says_why(tmp_path, name, line, new, reason):
    imported = dict.fromkeys(
        [tmp_path / "train.py", Path(os.__file__)], b"# coding: latin-1\na = 1\n"
    )
    with pytest.raises(UnusableEdit, match=reason):
        Draft().edited([Edit(tmp_path / name, name, line, "a = 1", new)], imported)


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool[0])
def test_diff_leaves_the_source_alone_and_reaches_above_the_folder(project, monkeypatch, tool):
    model = project.write(BUG, "model.py")
    script = project.write(f"import sys; sys.path.append('..'); import model\n{BUG}", "app/run.py")
    monkeypatch.chdir("app")
    outcome = project.fix("--diff", "fix.patch", "run.py")
    assert (outcome.status, outcome.says(f"git -C {project.folder.resolve()} apply")) == (0, True)
    assert all("y += 1" in path.read_text() for path in (model, script))
    apply(tool, "app/fix.patch", project.folder)
    assert all("y = y + 1" in path.read_text() for path in (model, script))


def test_no_patch_is_written_if_no_fix_holds(project):
    project.write(BUG)
    project.offer()
    assert project.fix("--diff", "fix.patch", "train.py").status == 1
    assert os.listdir() == ["train.py"]


def test_a_link_stays_a_link_and_the_file_keeps_its_mode(project):
    real = project.write(BUG, "real/main.py")
    real.chmod(0o751)
    project.script.symlink_to(real)
    assert "y = y + 1" in project.fix().text
    assert (project.script.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o751)
    assert os.listdir("real") == ["main.py"]


def test_a_link_into_installed_code_is_not_followed(project, monkeypatch):
    installed = project.write(BUG, "lib/python3/site-packages/net.py")
    monkeypatch.syspath_prepend(installed.parent)
    project.script.symlink_to(installed)
    outcome = project.fix()
    assert (outcome.status, outcome.untouched, outcome.says("installed code")) == (1, True, True)


def test_a_pyc_file_neither_hides_the_edit_nor_outlives_it(project):
    model = project.write(BUG, "model.py")
    project.write("import model")
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compiled = Path(py_compile.compile(model, invalidation_mode=unchecked))
    before = compiled.read_bytes()
    assert project.fix("--diff", "fix.patch", "train.py").status == 0
    assert compiled.read_bytes() == before
    assert (project.fix().status, compiled.exists()) == (0, False)


def test_one_read_only_file_keeps_all_from_being_written(project):
    model = project.write(BUG, "model.py")
    project.write(f"import model\n{BUG}").chmod(0o444)
    outcome = project.fix()
    assert (outcome.status, outcome.untouched, "y += 1" in model.read_text()) == (2, True, True)
    assert outcome.says("cannot write train.py: it is read-only")
    assert "+y = y + 1" in outcome.printed


def test_a_file_that_is_edited_meanwhile_is_left_as_its_author_left_it(project):
    project.write(BUG + "open(__file__, 'a').write('# mine\\n')\n")
    outcome = project.fix()
    assert (outcome.status, outcome.says("train.py changed while")) == (2, True)
    assert ("y += 1" in outcome.text, outcome.text.endswith("# mine\n")) == (True, True)


def test_a_write_that_fails_half_way_is_undone(tmp_path, monkeypatch):
    originals = {tmp_path / name: b"old" for name in ("a.py", "b.py")}
    for path in originals:
        path.write_bytes(b"old")
    replace = Path.replace

    def refuse_b(draft, path):
        if path.name == "b.py":
            raise PermissionError(13, "In use by another program")
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", refuse_b)
    with pytest.raises(GradwatchError, match=r"b\.py: in use by another program"):
        writing.write_sources(dict.fromkeys(originals, b"new"), originals)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == originals
