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
from gradwatch.wording import choose_language, say
from gradwatch.wording.languages import LANGUAGES

SILENT_FAILURE_STATUS = 3

_USAGE = """gradwatch [options] script.py [args ...]
       gradwatch [options] -m module [args ...]
       gradwatch --fix | --diff PATH [options] script.py [args ...]
       gradwatch [options] report.json"""
_TAKE_A_VALUE = ("--save", "--color", "--colour", "--diff", "--timeout", "--lang", "--own")


class UsageError(GradwatchError):
    """The command line makes no sense."""


@dataclass(frozen=True)
class Options:
    program: Program
    save: list[Path]
    fail_on_silent: bool
    break_on_write: bool
    keep_going: bool
    deep: bool
    values: bool
    nan: bool
    eager: bool
    quiet: bool
    colour: str
    fix: bool
    diff: Path | None
    timeout: float | None
    lang: str | None
    own: list[str]

    @property
    def repairs(self) -> bool:
        return self.fix or self.diff is not None

    @property
    def names_a_report(self) -> bool:
        return not self.program.is_module and self.program.target.lower().endswith(".json")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(say("command.see_help", message=message))


def language_for(arguments: list[str]) -> str:
    """Known before the rest is parsed, so that the help and the complaints are in it too."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--lang", choices=LANGUAGES)
    return choose_language(parser.parse_known_args(arguments[: _own_count(arguments)])[0].lang)


def _own_count(arguments: list[str]) -> int:
    """Counted by hand: argparse would drop a `--` that is meant for the program."""
    end = 0
    while end < len(arguments) and _is_own_option(arguments[end]):
        end += 2 if arguments[end] in _TAKE_A_VALUE else 1
    return end


def parse(arguments: list[str]) -> Options:
    parser, end = _parser(), _own_count(arguments)
    own, rest = parser.parse_args(arguments[:end]), arguments[end:]
    is_module = bool(rest) and rest[0].startswith("-m")
    if rest and rest[0] in ("-m", "--"):
        rest = rest[1:]
    elif is_module:
        rest = [rest[0].removeprefix("-m"), *rest[1:]]
    if not rest:
        parser.error(say("command.no_module_name") if is_module else say("command.no_program"))
    options = Options(Program(rest[0], rest[1:], is_module), **vars(own))
    if conflict := _conflict(options):
        parser.error(conflict)
    return options


def _conflict(options: Options) -> str | None:
    if not options.repairs:
        return None if options.timeout is None else say("command.lone_timeout")
    conflicts = {
        "--save": options.save,
        "--break": options.break_on_write,
        "--keep-going": options.keep_going,
        "--values": options.values,
        "--nan": options.nan,
        "--own": options.own,
        "--fail-on-silent": options.fail_on_silent,
        say("command.saved_report"): options.names_a_report,
        say("command.several_ranks"): current_rank() is not None,
    }
    found = next((name for name, given in conflicts.items() if given), None)
    return found and say("command.conflict", other=found)


def _patch_path(text: str) -> Path:
    if text.lower().endswith(".py"):  # the script, which the patch would overwrite
        raise argparse.ArgumentTypeError(say("command.patch_first", script=text))
    return Path(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(say("command.not_seconds", text=text))


def _is_own_option(argument: str) -> bool:
    return argument.startswith("-") and argument != "--" and not argument.startswith("-m")


def _version() -> str:
    try:
        return metadata.version("gradwatch")
    except metadata.PackageNotFoundError:
        return say("command.not_installed")


def _parser() -> _Parser:
    parser = _Parser("gradwatch", usage=_USAGE, description=say("help.command"), allow_abbrev=False)
    add = parser.add_argument
    add("--version", action="version", version=f"gradwatch {_version()}")
    add(
        "--fix",
        action="store_true",
        help=say("help.fix"),
    )
    add(
        "--diff",
        type=_patch_path,
        metavar="PATH",
        help=say("help.diff"),
    )
    add(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help=say("help.timeout"),
    )
    add(
        "--save",
        action="append",
        default=[],
        type=Path,
        metavar="PATH",
        help=say("help.save"),
    )
    add(
        "--fail-on-silent",
        action="store_true",
        help=say("help.fail_on_silent", status=SILENT_FAILURE_STATUS),
    )
    add(
        "--break",
        action="store_true",
        dest="break_on_write",
        help=say("help.break"),
    )
    add("--keep-going", action="store_true", help=say("rescue.help"))
    add("--deep", action="store_true", help=say("help.deep"))
    add("--nan", action="store_true", help=say("nan.help"))
    add("--eager", action="store_true", help=say("compiled.help"))
    add("--values", action="store_true", help=say("help.values"))
    add("--own", action="append", default=[], metavar="PACKAGE", help=say("library.own_help"))
    add("--quiet", action="store_true", help=say("help.quiet"))
    add(
        "--color",
        "--colour",
        choices=("auto", "always", "never"),
        default="auto",
        dest="colour",
        help=say("help.colour"),
    )
    add("--lang", choices=LANGUAGES, help=say("help.lang"))
    return parser
