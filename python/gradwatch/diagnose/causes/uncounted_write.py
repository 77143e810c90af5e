"""Any other op that writes without a bump."""

from gradwatch.diagnose.causes.uncounted import Uncounted


class UncountedWrite(Uncounted):
    name = "uncounted_write"

    def applies(self) -> bool:
        return self.is_unchecked
