"""What part installed packages, such as a trainer or a model zoo, play in an incident."""

from pathlib import Path

from gradwatch.diagnose.evidence.scene import Scene
from gradwatch.diagnose.source import syntax
from gradwatch.diagnose.source.names import Namer, translated
from gradwatch.trace.frames import all_frames, is_library_file, is_users_file, user_frame
from gradwatch.trace.installed import installed_as
from gradwatch.trace.model import Call, KnownBy
from gradwatch.trace.sources import Site
from gradwatch.wording import code, say, shorten


def package_of(site: Site) -> str:
    path = Path(installed_as(site.source.filename) or site.source.filename)
    return path.with_suffix("").parts[0]


def writing_line(scene: Scene) -> Site | None:
    """The library's line that wrote, if it was not the user's own."""
    write = scene.write
    return scene.sites.in_library(write.call) if write and write.known_by is KnownBy.CALL else None


def runs_within(inner: Call | None, outer: Call) -> bool:
    """Whether the user's call that led to `outer`, such as `trainer.fit()`, led to `inner` too."""
    own = user_frame(outer)
    if inner is None or own is None:
        return False
    return not is_users_file(own[0].co_filename) or own in all_frames(inner.frames, inner.scope)


def hidden_writer(scene: Scene) -> str | None:
    """The library's expression, where the user's would name the whole run and so say nothing."""
    site, write = writing_line(scene), scene.write
    if not (site and write and runs_within(scene.saving_call, write.call)):
        return None
    if scene.namer.inplace_module(write.call):
        return None  # its path says more
    if found := scene.syntax.at(site):
        tree, node = found
        text = Namer.brief(tree, tree.statement(node) if syntax.is_store(node) else node)
    else:
        text = shorten(site.code) or translated(write.op)
    return say("library.writer", writer=code(text), package=code(package_of(site)))


def callback_of(scene: Scene, call: Call | None, outer: Call) -> tuple[Site, Site] | None:
    """Within the user's call that led to `outer`: the user's function that a library called on
    the way to `call`, and the library's line that did so."""
    own, start = None, user_frame(outer)
    for frame in all_frames(call.frames, call.scope) if call and runs_within(call, outer) else ():
        if is_users_file(frame[0].co_filename):
            if frame == start:
                break
            own = frame
        elif own and is_library_file(frame[0].co_filename):
            return scene.sites.at(*own), scene.sites.at(*frame)
    return None
