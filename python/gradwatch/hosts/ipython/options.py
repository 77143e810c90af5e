"""The options of `%%gradwatch`."""

import argparse
import keyword
import shlex
from typing import NoReturn

from IPython.core.error import UsageError

from gradwatch.errors import ReportError
from gradwatch.report import check_save_path


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def _variable(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise argparse.ArgumentTypeError(f"{name!r} is not a variable name")
    return name


def _path(path: str) -> str:
    try:
        return str(check_save_path(path).absolute())  # the cell may change directory
    except ReportError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


PARSER = _Parser(prog="%%gradwatch", add_help=False, allow_abbrev=False)
PARSER.add_argument(
    "-o", dest="output", metavar="NAME", type=_variable, help="keep the report in this variable"
)
PARSER.add_argument(
    "--view",
    choices=["auto", "widget", "static", "text"],
    default="auto",
    help="how to show the report; auto is the widget in VS Code and Colab",
)
PARSER.add_argument("--quiet", action="store_true", help="show the report only on an alarm")
PARSER.add_argument(
    "--save", metavar="PATH", type=_path, help="write it as .json, .html, .svg or .dot"
)
PARSER.add_argument(
    "--break",
    dest="break_on_write",
    action="store_true",
    help="raise at the write itself, so that %%debug lands on it",
)
PARSER.add_argument("--deep", action="store_true", help="fingerprint every saved tensor")
PARSER.add_argument("--values", action="store_true", help="keep the values of tiny tensors")


def parse(line: str) -> argparse.Namespace:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.escape = True, ""  # backslashes belong to Windows paths
    try:
        words = list(lexer)
    except ValueError as error:
        PARSER.error(str(error).lower())
    return PARSER.parse_args(words)
