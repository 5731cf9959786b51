"""Waiting for a slow job: a line on the terminal that says what it is doing, and Ctrl-C."""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

PATIENCE = 1.5
"""Seconds before anything is shown."""

_CLEAR = "\r\x1b[K"
_doing = ""


def show(text: str) -> None:
    """Say what is being done, for any status line that is open."""
    global _doing
    _doing = text


@contextmanager
def status_line(text: str = "starting") -> Iterator[Callable[[str], None]]:
    """Shows the text, which `show` changes. Writes nothing unless stderr is a terminal."""
    if (stream := sys.stderr) is None or not stream.isatty():
        yield show
        return
    show(text)
    began, finished = time.monotonic(), threading.Event()

    def tick() -> None:
        if finished.wait(PATIENCE):
            return
        while not finished.is_set():
            stream.write(f"{_CLEAR}schedc: {_doing} ({time.monotonic() - began:.0f} s)")
            stream.flush()
            finished.wait(0.25)
        stream.write(_CLEAR)
        stream.flush()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield show
    finally:
        finished.set()
        ticker.join()


@contextmanager
def on_ctrl_c(usual: Any, instead: Any) -> Iterator[None]:
    """Handle SIGINT by `instead` for a while, if its handler is `usual` and this thread may."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    signal.signal(signal.SIGINT, instead)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
