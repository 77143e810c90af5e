"""Keeping a cell's outputs from the front end."""

import re
import sys
from functools import partial
from typing import Any

from IPython.core.error import UsageError

from gradwatch.format.types import CellOutput, present
from gradwatch.wording import say

_OUTPUTS = {
    "stream",
    "display_data",
    "update_display_data",
    "execute_result",
    "error",
    "clear_output",
}
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class WithheldOutputs:
    """Stops outputs where they leave the kernel.

    Replacing `sys.stdout` would miss the traceback, C++ warnings and any logger that has the stream
    already, and a logger that the cell made would keep the replacement for good.
    """

    def __init__(self, shell: Any) -> None:
        self._session: Any = getattr(shell.display_pub, "session", None)
        if self._session is None:
            raise UsageError(say("quiz.needs_notebook"))
        self._shell = shell
        self._send = self._session.send
        self._debugs_errors = shell.call_pdb
        self._messages: list[tuple[str, dict[str, Any], partial[Any]]] = []

    def start(self) -> None:
        _flush()
        self._session.send = self._withhold
        self._shell.call_pdb = False  # its prompt would announce an error

    def stop(self) -> None:
        try:
            _flush()
        finally:
            self._session.send = self._send
            self._shell.call_pdb = self._debugs_errors

    def release(self) -> None:
        """Send them after all."""
        for _, _, send in self._messages:
            send()

    def outputs(self) -> list[CellOutput]:
        outputs: list[CellOutput] = []
        before = None
        for kind, content, _ in self._messages:
            if kind == "clear_output":
                outputs.clear()
            elif kind == before == "stream":
                outputs[-1]["text"] += _plain(content["text"])
            else:
                outputs.append(_output(kind, content))
            before = kind
        return outputs

    def _withhold(self, stream: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        """`message` is a whole one, or only a type with the content after it."""
        kind = message if isinstance(message, str) else message["header"]["msg_type"]
        send = partial(self._send, stream, message, *args, **kwargs)
        if kind not in _OUTPUTS:
            return send()
        if isinstance(message, str):
            content = args[0] if args else kwargs["content"]
        else:
            content = message["content"]
        self._messages.append((kind, content, send))
        return None


def _output(kind: str, content: dict[str, Any]) -> CellOutput:
    if kind == "stream":
        return {"text": _plain(content["text"])}
    if kind == "error":
        return {
            "text": f"{content['ename']}: {content['evalue']}",
            "traceback": _plain("\n".join(content["traceback"])),
        }
    data = content["data"]
    return {"text": _plain(data.get("text/plain", "")), **present(png=data.get("image/png"))}


def _plain(text: str) -> str:
    return _COLOUR.sub("", text)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
