"""Which other threads could be running the user's code."""

import gc
import sys
import threading
from types import FrameType

from gradwatch.record import watches
from gradwatch.trace.frames import frames_from, is_library_file, is_torch_file, is_users_file

watched: set[int] = set()
"""The threads whose calls are seen."""
has_company = False
"""Since the watch began, a second thread has been able to run the user's code."""
_at_work: set[int] = set()
"""The living threads that could build a graph at any moment."""


def join() -> None:
    global has_company
    watched.add(threading.get_ident())
    has_company = has_company or (len(watched) > 1 and bool(others_at_work()))
    if sys.getprofile() is not _wait_for_work:
        _at_work.add(threading.get_ident())


def leave() -> None:
    watched.discard(threading.get_ident())


def begin(thread: threading.Thread) -> None:
    """A library's own, such as a progress bar's, is not at work until it shows otherwise."""
    body = getattr(thread, "_target", None) or thread.run
    filename = getattr(getattr(body, "__code__", None), "co_filename", None)
    if filename and is_library_file(filename) and threading.getprofile() is None:
        sys.setprofile(_wait_for_work)


def end() -> None:
    _at_work.discard(threading.get_ident())


def _wait_for_work(frame: FrameType, *_: object) -> None:
    code = frame.f_code
    is_torchs = is_torch_file(code.co_filename) or code.co_name == "__torch_function__"
    if not watches.running or is_torchs or is_users_file(code.co_filename):
        sys.setprofile(None)
        _at_work.add(threading.get_ident())


def has_company_at_work() -> bool:
    return has_company and len(_at_work) > 1


def look_for_company() -> None:
    global has_company
    has_company = bool(others := others_at_work())
    _at_work.intersection_update(watched)
    _at_work.update(others)


def stacks_of_others() -> dict[int, list[FrameType]]:
    """Innermost first. On Python 3.11, asking for a frame can start a garbage collection.

    If the frame's thread got to run and return during that, the process could crash.
    """
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        tops = sys._current_frames()
        del tops[threading.get_ident()]  # a frame that held itself would keep its callers' tensors
        return {thread: [*frames_from(top)] for thread, top in tops.items()}
    finally:
        if was_collecting:
            gc.enable()


def others_at_work() -> set[int]:
    stacks = stacks_of_others().items()
    return {thread for thread, stack in stacks if any(map(_may_run_users_code, stack))}


def are_some_unwatched() -> bool:
    return bool(others_at_work() - watched)


def _may_run_users_code(frame: FrameType) -> bool:
    code = frame.f_code
    # Unlike an executor's, the tasks of this pool's threads pass nothing that can be wrapped.
    is_pool = code.co_name == "worker" and frame.f_globals["__name__"] == "multiprocessing.pool"
    return is_pool or is_users_file(code.co_filename)
