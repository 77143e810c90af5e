"""Choosing a language, and what a report is like in Chinese."""

import io
import json
import re
import sys

import pytest

import gradwatch
import programs
from gradwatch.diagnose.source.names import op_name
from gradwatch.hosts.cli.run import main
from gradwatch.hosts.console import text_for
from gradwatch.render.html import to_html
from gradwatch.render.terminal import WIDTH, Terminal, cells
from gradwatch.render.text import to_text
from gradwatch.trace.model import BROADCAST_OP, COMPILED_OP, CUDA_GRAPH_OP
from gradwatch.wording import languages
from processes import run_warm
from reporting import (
    BROKEN,
    CASES,
    SAVED_REPORT,
    SILENT,
    Markup,
    case_report,
    watch_file,
    watch_source,
    write_program,
)

SAMPLES = [
    "zeros_convolved_then_filled",
    "meta_step_then_old_loss",
    "discriminator_steps_before_generator",
    "physics_loss_after_step",
    "stacked_codes_keep_their_graph",
]
OVERWROTE = "`y += 1` 覆盖了 `y`"
LAB_SETTINGS = "@jupyterlab/translation-extension/plugin.jupyterlab-settings"


def decisions(report):
    """What programs read, which no language may change."""
    return report.status, [
        (one.kind, one.cause, one.saved.site.line, [[e.new for e in f.edits] for f in one.fixes])
        for one in report.findings
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_chinese_report_comes_to_the_same_and_has_no_english_left(name):
    english, chinese = case_report(name), watch_file(CASES / f"{name}.py", lang="zh")
    without_comments = [re.sub("# .*?\\\\n", "", repr(decisions(r))) for r in (english, chinese)]
    assert without_comments[0] == without_comments[1]
    prose = [line for line in str(chinese).split("\n") if not re.match(r" +(\d+|│|\+|-->) ", line)]
    assert max(map(cells, prose)) <= WIDTH
    words = re.sub("`.*?`|（.*?）", "", "\n".join(prose))
    assert re.findall("[a-z]{2,} [a-z]{2,}", words) == []
    assert "[1] 在此保存：此时版本号为" in str(chinese)
    assert "无效的做法" in Markup(to_html(chinese.to_dict(), max_picture_bytes=0)).text


def test_an_op_that_is_named_in_words_is_translated():
    report = watch_file(CASES / "compiled_region_weight_changed.py", lang="zh").to_dict()
    assert "编译区域" in [node.get("op") for node in report["nodes"]]
    assert COMPILED_OP not in json.dumps(report)
    with languages.speaking("zh"):
        assert not any(op_name(op).isascii() for op in (CUDA_GRAPH_OP, BROADCAST_OP))


def test_a_saved_report_keeps_its_language(tmp_path):
    path = watch_source(tmp_path, BROKEN, lang="zh").save(tmp_path / "report.json")
    assert str(gradwatch.load(path)).startswith(f"错误：{OVERWROTE}")
    english = str(gradwatch.load(SAVED_REPORT))
    with languages.speaking("zh"):
        assert str(gradwatch.load(SAVED_REPORT)) == english
    from_a_later_release = gradwatch.load(SAVED_REPORT).to_dict() | {"language": "eo"}
    assert to_text(from_a_later_release) == english


@pytest.mark.parametrize(
    ("variables", "lab_settings", "expected"),
    [
        ({"LANG": "zh_CN.UTF-8"}, None, "zh"),
        ({"LANG": "Chinese (Simplified)_China.936"}, None, "zh"),
        ({"LANG": "de_DE.UTF-8"}, None, "en"),
        ({"LANG": "zh_CN.UTF-8", "LC_ALL": "C"}, None, "en"),
        ({"LANG": "en_GB", "LANGUAGE": "zh_CN:en"}, None, "zh"),
        ({"LANG": "zh_CN", "GRADWATCH_LANG": "en"}, '{"locale": "zh_CN"}', "en"),
        ({"LANG": "C"}, '{\n// Language\n"locale": "zh_CN",\n}', "zh"),
        ({"LANG": "zh_CN"}, '{"locale": "en"}', "en"),
        ({"LANG": "zh_CN"}, '{"locale": "default"}', "zh"),
        ({"LANG": "zh_CN"}, "{broken", "zh"),
    ],
)
def test_the_default_language(monkeypatch, tmp_path, variables, lab_settings, expected):
    for name in ("GRADWATCH_LANG", "LANGUAGE", "LC_ALL", "LC_MESSAGES", "JPY_SESSION_NAME"):
        monkeypatch.delenv(name, raising=False)
    if lab_settings:
        write_program(tmp_path, lab_settings, LAB_SETTINGS)
        variables = variables | {"JPY_SESSION_NAME": "a.ipynb", "JUPYTERLAB_SETTINGS_DIR": tmp_path}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert languages.current() == expected


def test_an_unknown_language_is_refused_by_name(monkeypatch, capsys):
    with pytest.raises(gradwatch.GradwatchError, match="lang must be en / zh, not 'fr'"):
        gradwatch.watch(lang="fr")
    assert main(["--lang", "fr", "train.py"]) == 2
    monkeypatch.setenv("GRADWATCH_LANG", "fr")
    assert main(["train.py"]) == 2
    assert re.search("--lang: invalid choice.*\n.*GRADWATCH_LANG must be", capsys.readouterr().err)


def test_the_magic_takes_a_language_for_its_cell_alone():
    assert programs.run(BROKEN, "--lang zh").alarms[0]["headline"].startswith(OVERWROTE)
    assert programs.run(BROKEN).alarms[0]["headline"].startswith("`y += 1` overwrote `y`")


def test_the_command_line_complains_in_the_language_asked_for(capsys):
    assert main(["--lang", "zh", "missing.py", "--lang", "en"]) == 2
    assert capsys.readouterr().err == "gradwatch: 错误：无法打开 missing.py：文件不存在\n"


def test_a_repair_is_told_in_chinese(tmp_path):
    write_program(tmp_path, BROKEN)
    result = run_warm("-m", "gradwatch", "--lang=zh", "--fix", "train.py", cwd=tmp_path)
    assert f"错误：{OVERWROTE}" in result.stderr
    assert "已修复 train.py。" in result.stderr


def test_pytest_fails_a_test_in_chinese(tmp_path):
    write_program(tmp_path, f"def test_it():\n    exec({SILENT!r})", "test_it.py")
    plugin = ["-p", "gradwatch.hosts.pytest.plugin", "--gradwatch", "--gradwatch-lang", "zh"]
    result = run_warm("-m", "pytest", *plugin, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "静默的梯度错误：" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("indent", range(8))
def test_chinese_is_wrapped_by_width_and_keeps_its_marks_in_place(indent):
    prose = "调用 `a.add_(1, alpha=2)`（原地操作），然后 PyTorch 报错。" * 12
    out = Terminal(colour=False, encoding="utf-8")
    out.paragraph(prose, indent=indent)
    lines = out.text().split("\n")
    assert "".join(lines).replace(" ", "") == prose.replace(" ", "")
    assert all(WIDTH - 24 < cells(line) <= WIDTH for line in lines[:-1])
    assert not [line for line in lines if line.strip()[0] in "，。）" or line[-1] == "（"]
    assert all(line.count("`") % 2 == 0 for line in lines)


def test_a_chinese_code_page_loses_only_the_signs_that_it_lacks(tmp_path, monkeypatch):
    report = watch_source(tmp_path, BROKEN.replace("exp", "tanh"), lang="zh").to_dict()
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.BytesIO(), "gbk"))
    assert "的导数是 1 - y^2" in text_for(sys.stderr, report)


def test_the_chinese_notebook_has_the_code_of_the_english_one():
    def code(name):
        cells = json.loads((CASES.parents[1] / "notebooks" / name).read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        return [re.sub("# .*| --lang zh", "", source) for source in sources]

    assert code("01-getting-started.zh.ipynb") == code("01-getting-started.ipynb")
