"""The command line's options, and where they end and the program's begin."""

import argparse
import contextlib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from gradwatch.errors import GradwatchError
from gradwatch.hosts.cli.program import Program
from gradwatch.hosts.cli.ranks import current_rank

SILENT_FAILURE_STATUS = 3

_USAGE = """gradwatch [options] script.py [args ...]
       gradwatch [options] -m module [args ...]
       gradwatch --fix | --diff PATH [options] script.py [args ...]
       gradwatch [options] report.json"""
_DESCRIPTION = """Run a Python program, and name the in-place operation that breaks its backward
pass or changes its gradients. Given a saved report, print it, or convert it with --save."""
_TAKE_A_VALUE = ("--save", "--color", "--colour", "--diff", "--timeout")


class UsageError(GradwatchError):
    """The command line makes no sense."""


@dataclass(frozen=True)
class Options:
    program: Program
    save: list[Path]
    fail_on_silent: bool
    break_on_write: bool
    deep: bool
    values: bool
    quiet: bool
    colour: str
    fix: bool
    diff: Path | None
    timeout: float | None

    @property
    def repairs(self) -> bool:
        return self.fix or self.diff is not None

    @property
    def names_a_report(self) -> bool:
        return not self.program.is_module and self.program.target.lower().endswith(".json")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see gradwatch --help)")


def parse(arguments: list[str]) -> Options:
    # Split by hand: argparse would drop a `--` that is meant for the program.
    end = 0
    while end < len(arguments) and _is_own_option(arguments[end]):
        end += 2 if arguments[end] in _TAKE_A_VALUE else 1
    parser = _parser()
    own, rest = parser.parse_args(arguments[:end]), arguments[end:]
    is_module = bool(rest) and rest[0].startswith("-m")
    if rest and rest[0] in ("-m", "--"):
        rest = rest[1:]
    elif is_module:
        rest = [rest[0].removeprefix("-m"), *rest[1:]]
    if not rest:
        parser.error("-m needs a module's name" if is_module else "name a script, or -m module")
    options = Options(Program(rest[0], rest[1:], is_module), **vars(own))
    if conflict := _conflict(options):
        parser.error(conflict)
    return options


def _conflict(options: Options) -> str | None:
    if not options.repairs:
        return None if options.timeout is None else "--timeout goes with --fix or --diff"
    conflicts = {
        "--save": options.save,
        "--break": options.break_on_write,
        "--values": options.values,
        "--fail-on-silent": options.fail_on_silent,
        "a saved report": options.names_a_report,
        "a job of several ranks": current_rank() is not None,
    }
    found = next((name for name, given in conflicts.items() if given), None)
    return found and f"--fix and --diff do not go with {found}"


def _patch_path(text: str) -> Path:
    if text.lower().endswith(".py"):  # the script, which the patch would overwrite
        raise argparse.ArgumentTypeError(f"name the patch first, as in --diff fix.patch {text}")
    return Path(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _is_own_option(argument: str) -> bool:
    return argument.startswith("-") and argument != "--" and not argument.startswith("-m")


def _version() -> str:
    try:
        return metadata.version("gradwatch")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _parser() -> _Parser:
    parser = _Parser("gradwatch", usage=_USAGE, description=_DESCRIPTION, allow_abbrev=False)
    add = parser.add_argument
    add("--version", action="version", version=f"gradwatch {_version()}")
    add(
        "--fix",
        action="store_true",
        help="try the fixes by running the program several times, and write the one that holds",
    )
    add(
        "--diff",
        type=_patch_path,
        metavar="PATH",
        help="as --fix, but write a patch to PATH and leave the source alone",
    )
    add(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="with --fix or --diff, give up a run that goes this long with no step or backward",
    )
    add(
        "--save",
        action="append",
        default=[],
        type=Path,
        metavar="PATH",
        help="write the report as .html, .json, .svg or .dot; may be repeated",
    )
    add(
        "--fail-on-silent",
        action="store_true",
        help=f"exit with status {SILENT_FAILURE_STATUS} after a silent wrong gradient",
    )
    add(
        "--break",
        action="store_true",
        dest="break_on_write",
        help="raise at the write itself, not in the backward pass that it would break",
    )
    add("--deep", action="store_true", help="fingerprint every saved tensor (slower)")
    add("--values", action="store_true", help="keep the values of tiny tensors in the report")
    add("--quiet", action="store_true", help="print nothing unless there is an alarm")
    add(
        "--color",
        "--colour",
        choices=("auto", "always", "never"),
        default="auto",
        dest="colour",
        help="auto uses colour on a terminal, unless NO_COLOR is set",
    )
    return parser
