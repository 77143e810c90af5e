"""What a report says of processes other than its own."""

from gradwatch.trace.processes import Child
from gradwatch.wording import code, listing, say, sentence, shorten

LONGEST_NAME = 60


def label(child: Child) -> str:
    if child.rank is None:
        return code(shorten(child.name, LONGEST_NAME))
    return say("process.rank", rank=child.rank)


def listed(children: list[Child]) -> str:
    return listing(list(dict.fromkeys(map(label, children))))


def holes(unseen: list[Child], has_trained: bool) -> list[Child]:
    """A process that may only prepare data spoils no all-clear, if the training was seen."""
    return [child for child in unseen if child.is_sure_to_train or not has_trained]


def headline(unseen: list[Child]) -> str:
    return say("process.hole", who=listed(unseen))


def notices(unwatched: list[Child], has_trained: bool) -> list[str]:
    sure = holes(unwatched, has_trained)
    told = [child for child in unwatched if child.by_user or child in sure]
    return [sentence("process.unwatched", who=listed(told))] if told else []
