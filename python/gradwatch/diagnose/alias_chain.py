"""How the written tensor comes to share memory with the saved one."""

from gradwatch.diagnose.evidence.arrays import exporting_call
from gradwatch.diagnose.evidence.story import Story
from gradwatch.trace.model import Call
from gradwatch.wording import code, say, sentence


def alias_chain(story: Story) -> list[tuple[str, Call | None]]:
    target = story.write.target if story.write else None
    calls = dict.fromkeys(
        [*(story.save.chain if story.save else ()), *(target.chain if target else ())]
    )
    exported = exporting_call(story)
    if not ((calls or exported) and story.save):
        return []
    links: dict[str, Call | None] = {
        sentence("alias.base", **story.words): story.save.memory.origin
    }
    for call in calls:
        kind = {"detach": "detach", ".data": "data"}.get(call.op, "view")
        links[sentence(f"alias.{kind}", alias=story.namer.alias(call).prose)] = call
    if exported:
        links[say("alias.array", alias=code(story.namer.expression(exported) or "?"))] = exported
    return list(links.items())
