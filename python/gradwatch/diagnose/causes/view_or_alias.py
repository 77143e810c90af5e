"""The write went through another tensor on the same memory and version counter."""

from gradwatch.diagnose.causes.overwrite import Overwrite


class ViewOrAlias(Overwrite):
    name = "view_or_alias"
    remedies = ("data", "detach", "retain_graph")

    def applies(self) -> bool:
        save, write = self.story.save, self.story.write
        written = write.target.chain if write and write.target else []
        return [*(save.chain if save else ())] != written
