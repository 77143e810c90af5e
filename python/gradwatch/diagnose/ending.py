"""The exception that ended a watched block, and what the report says of it."""

from dataclasses import dataclass
from traceback import format_exception_only

from gradwatch.format.types import Finding
from gradwatch.wording import code, say, shorten

LONGEST_MESSAGE = 160


@dataclass(frozen=True)
class Ending:
    """Only the words, since the exception's frames would keep the user's tensors alive."""

    text: str

    @classmethod
    def of(cls, error: BaseException | None) -> "Ending | None":
        """None if the block ended as it meant to."""
        if isinstance(error, SystemExit):
            failed = error.code if isinstance(error.code, int) else error.code is not None
            if not failed:
                return None
        elif error is None or isinstance(error, GeneratorExit):
            return None
        lines = format_exception_only(error)
        # A `SyntaxError` starts with indented lines that quote the source.
        return cls(next(line for line in lines if not line.startswith(" ")).strip())

    @property
    def prose(self) -> str:
        return code(shorten(self.text.partition("\n")[0], LONGEST_MESSAGE))

    def is_a(self, class_name: str) -> bool:
        return self.text.partition(":")[0].rpartition(".")[2] == class_name

    def is_told(self, headline: str, findings: list[Finding]) -> bool:
        """Whether the headline names it, or a finding or another notice is about it."""
        raised = (one["headline"] if one.get("stopped") else one.get("message") for one in findings)
        told = (*raised, say("rescue.refused"))
        return self.prose in headline or any(text and text.strip() in self.text for text in told)
