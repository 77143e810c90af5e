"""Read-only access to a report's findings, by attribute or by key."""

from gradwatch.format import attributes
from gradwatch.render.prose import plain


class Finding(attributes.Finding):
    """One stale tensor or related error: `finding.kind`, `finding.writes[0].site.line`.

    docs/report-format.md lists the fields.
    """

    __slots__ = ()

    @property
    def is_alarm(self) -> bool:
        return self.kind not in ("latent", "unreached")

    @property
    def went_unraised(self) -> bool:
        """An alarm that the program ran past: a silent one, a NaN, or a rescued error."""
        return self.kind in ("silent", "nan") or (self.is_alarm and bool(self.get("rescued")))

    @property
    def quiet(self) -> bool:  # type: ignore[override]
        return bool(self.get("quiet"))

    @property
    def message(self) -> str | None:  # type: ignore[override]
        """PyTorch's own message, if it raised."""
        return self._fields.get("message")

    def __repr__(self) -> str:
        return f"<Finding {self.kind}: {plain(self.headline)}>"
