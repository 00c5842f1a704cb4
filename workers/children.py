"""Runs a function in a fork of this process."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from stepring._shared.die_with_parent import die_with


def in_child(work: Callable[[], bytes]) -> bytes:
    """The daemon has the deadline, and kills this whole process group when it passes."""
    result, parent = os.memfd_create("result"), os.getpid()

    def run() -> None:
        die_with(parent)
        os.write(result, work())

    if not (pid := os.fork()):
        exit_after(run)
    if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        sys.exit(f"its child ended with status {code}")
    with os.fdopen(result, "rb") as file:
        file.seek(0)
        return file.read()


def exit_after(work: Callable[[], object]) -> NoReturn:
    """A forked child must never return into its parent's loop."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
