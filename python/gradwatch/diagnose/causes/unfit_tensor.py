"""What the causes share in which PyTorch refused a call for the kind of tensor that it got."""

from gradwatch.diagnose.causes.one_line import OneLine
from gradwatch.format import types as fmt
from gradwatch.wording import code, say


class UnfitTensor(OneLine):
    def own_words(self) -> dict[str, str]:
        story, refused = self.story, self.story.incident.refused
        words = {"use": code(story.namer.expression(refused) or "?")}
        if story.save and (name := story.namer.argument(refused, story.save.memory)):
            words["tensor"] = code(name)
        return words

    def captions(self, label: str) -> fmt.Captions:
        return super().captions(label) | {
            "tensor": say(f"{self.caption}.leaf"),
            "writes": say(f"{self.caption}.edge"),
        }
