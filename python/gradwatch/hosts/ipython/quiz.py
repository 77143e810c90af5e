"""`%%gradwatch --quiz`: nothing that the cell puts out is shown before the reveal."""

import sys

from gradwatch.diagnose.quiz import make_quiz
from gradwatch.hosts.ipython.withheld import WithheldOutputs
from gradwatch.render.language import language_of
from gradwatch.report import Report
from gradwatch.wording import say
from gradwatch.wording.languages import speaking


def as_quiz(
    report: Report, withheld: WithheldOutputs, error: BaseException | None
) -> Report | None:
    """The report with its quiz. If the run makes none, the cell's outputs are shown after all."""
    data = report.to_dict()
    was_interrupted = error is not None and not isinstance(error, Exception)
    with speaking(language_of(data)):
        if not was_interrupted and (quiz := make_quiz(data, withheld.outputs())):
            return Report(data | {"quiz": quiz})
        withheld.release()
        print(say("quiz.no_answer"), file=sys.stderr)
    return None
