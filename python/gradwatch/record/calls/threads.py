"""Which other threads could be running the user's code."""

import sys
import threading
from types import FrameType

from gradwatch.trace.frames import is_users_file

watched: set[int] = set()
"""The threads whose calls are seen."""
has_company = False
"""Since the watch began, a second thread has been able to run the user's code."""


def join() -> None:
    global has_company
    watched.add(threading.get_ident())
    has_company = has_company or (len(watched) > 1 and bool(others_at_work()))


def leave() -> None:
    watched.discard(threading.get_ident())


def look_for_company() -> None:
    global has_company
    has_company = bool(others_at_work())


def others_at_work() -> set[int]:
    others = sys._current_frames()
    del others[threading.get_ident()]  # a frame that held itself would keep its callers' tensors
    return {thread for thread, frame in others.items() if _may_run_users_code(frame)}


def are_some_unwatched() -> bool:
    return bool(others_at_work() - watched)


def _may_run_users_code(frame: FrameType | None) -> bool:
    while frame:
        code = frame.f_code
        # Unlike an executor's, the tasks of this pool's threads pass nothing that can be wrapped.
        is_pool = code.co_name == "worker" and frame.f_globals["__name__"] == "multiprocessing.pool"
        if is_pool or is_users_file(code.co_filename):
            return True
        frame = frame.f_back
    return False
