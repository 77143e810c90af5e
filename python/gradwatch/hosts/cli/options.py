"""The command line's options, and where they end and the program's begin."""

import argparse
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from gradwatch.errors import GradwatchError
from gradwatch.hosts.cli.program import Program

SILENT_FAILURE_STATUS = 3

_USAGE = """gradwatch [options] script.py [args ...]
       gradwatch [options] -m module [args ...]
       gradwatch [options] report.json"""
_DESCRIPTION = """Run a Python program, and name the in-place operation that breaks its backward
pass or changes its gradients. Given a saved report, print it, or convert it with --save."""
_TAKE_A_VALUE = ("--save", "--color", "--colour")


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
    return Options(Program(rest[0], rest[1:], is_module), **vars(own))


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
