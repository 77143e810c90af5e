"""The options of `%%gradwatch`."""

import argparse
import keyword
import shlex
from typing import NoReturn

from IPython.core.error import UsageError

from gradwatch.errors import ReportError
from gradwatch.report import check_save_path
from gradwatch.wording import say
from gradwatch.wording.languages import LANGUAGES


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def _variable(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise argparse.ArgumentTypeError(say("magic.not_variable", name=name))
    return name


def _path(path: str) -> str:
    try:
        return str(check_save_path(path).absolute())  # the cell may change directory
    except ReportError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


PARSER = _Parser(prog="%%gradwatch", add_help=False, allow_abbrev=False)
PARSER.add_argument("-o", dest="output", metavar="NAME", type=_variable, help=say("help.output"))
PARSER.add_argument(
    "--view",
    choices=["auto", "widget", "static", "text"],
    default="auto",
    help=say("help.view"),
)
PARSER.add_argument("--quiet", action="store_true", help=say("help.cell_quiet"))
PARSER.add_argument("--save", metavar="PATH", type=_path, help=say("help.cell_save"))
PARSER.add_argument(
    "--break",
    dest="break_on_write",
    action="store_true",
    help=say("help.cell_break"),
)
PARSER.add_argument("--keep-going", action="store_true", help=say("rescue.help"))
PARSER.add_argument("--deep", action="store_true", help=say("help.deep"))
PARSER.add_argument("--nan", action="store_true", help=say("nan.help"))
PARSER.add_argument("--eager", action="store_true", help=say("compiled.help"))
PARSER.add_argument("--values", action="store_true", help=say("help.values"))
PARSER.add_argument(
    "--own", action="append", default=[], metavar="PACKAGE", help=say("library.own_help")
)
PARSER.add_argument("--lang", choices=LANGUAGES, help=say("help.lang"))
PARSER.add_argument("--quiz", action="store_true", help=say("quiz.help"))


def parse(line: str) -> argparse.Namespace:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.escape = True, ""  # backslashes belong to Windows paths
    try:
        words = list(lexer)
    except ValueError as error:
        PARSER.error(str(error).lower())
    options = PARSER.parse_args(words)
    if options.quiz:
        _check_quiz(options)
    return options


def _check_quiz(options: argparse.Namespace) -> None:
    telling = {
        "--quiet": options.quiet,
        "--break": options.break_on_write,
        f"--view {options.view}": options.view in ("static", "text"),
    }
    for option, is_given in telling.items():
        if is_given:
            raise UsageError(say("quiz.conflict", option=option))
