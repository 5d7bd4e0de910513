"""Ctrl-C and SIGTERM. They are held back until a step ends, so that the run can save a consistent state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(BaseException):
    """A signal has arrived, and it is now safe to save."""


class Signals:
    def __init__(self) -> None:
        self.received = 0  # the number of the first signal
        self._may_stop_now = False

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """In this block, a signal only sets `received`."""
        previous = {}
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in signal.SIGINT, signal.SIGTERM:
                previous[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """In this block, a signal raises Stopped at once. It is for work that changes nothing, such as scoring."""
        self._may_stop_now = True
        try:
            if self.received:
                raise Stopped
            yield
        finally:
            self._may_stop_now = False

    def _handle(self, number: int, frame: object) -> None:
        if not self.received:
            self.received = number
            if self._may_stop_now:
                raise Stopped
        elif number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
