"""The notices for files that have changed since their code was loaded."""

import os

from gradwatch.trace.sources import Sites
from gradwatch.wording import code, say


def outdated_notices(sites: Sites) -> list[str]:
    """One for each file that the report has looked at."""
    notices = {}
    # A version that is unknown comes last, and so has the word.
    for source in sorted(sites.sources, key=lambda source: not source.compiled):
        if source.outdated:
            file, module = code(os.path.basename(source.filename)), sites.module_of(source)
            what = say(f"outdated.{source.outdated}", file=file, module=module)
            shown = say("outdated.quoted" if source.compiled else "outdated.unknown")
            notices[source.filename] = f"{what} {shown}"
    return list(notices.values())
