"""Running `gradwatch --fix` from a test, with the report's own fixes or with made-up ones."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from gradwatch.hosts.cli import main
from gradwatch.hosts.cli.repair import search
from gradwatch.hosts.cli.repair.candidates import Candidate
from gradwatch.hosts.cli.repair.draft import Edit
from reporting import write_program

HEAD = "import torch\nfrom torch import nn\n"


@dataclass
class Outcome:
    status: int
    printed: str
    text: str
    """Of train.py, afterwards."""
    untouched: bool

    def says(self, words):
        return words in " ".join(self.printed.split())


class Project:
    """A folder with a train.py. The runs are forked from the test's process, which has torch."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._monkeypatch, self._capsys = folder, monkeypatch, capsys
        self.script = folder / "train.py"
        monkeypatch.chdir(folder)

    def write(self, source, name="train.py"):
        return write_program(self.folder, HEAD + textwrap.dedent(source), name)

    def candidate(self, *changes, keeps_result=False, name="train.py", title="Made up"):
        """Each change is some text of the file, and what takes its place."""
        path = Path(self.folder, name).resolve()
        text, edits = path.read_text(encoding="utf-8"), []
        for old, new in changes:
            assert text.count(old) == 1, old
            start = text.rfind("\n", 0, text.index(old)) + 1
            lines = text[start : text.index("\n", text.index(old) + len(old))]
            edited = lines.replace(old, new)
            line = text.count("\n", 0, start) + 1
            edits.append(Edit(path, name, line, lines, edited if edited.strip() else ""))
        return Candidate(title, "", keeps_result, edits)

    def offer(self, *candidates):
        """In place of the fixes of the first run's alarm. Later alarms get none."""
        waiting = [list(candidates)]
        self._monkeypatch.setattr(search, "candidates", lambda _: waiting.pop() if waiting else [])

    def fix(self, *arguments):
        before = self.script.read_bytes() if self.script.exists() else b""
        status = main(["--color", "never", *(arguments or ["--fix", "train.py"])])
        after = self.script.read_bytes() if self.script.exists() else b""
        printed = self._capsys.readouterr().err
        return Outcome(status, printed, after.decode(errors="replace"), after == before)
