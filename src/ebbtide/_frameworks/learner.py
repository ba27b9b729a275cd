"""Runs the planner for a device, on the program's own threads, between its operators."""

import threading
import time

from ebbtide._library.engine import Engine
from ebbtide._planning.planner import Planner

_OPERATORS_PER_DRAIN = 8
_REST_PER_PLANNING_SECOND = 20


class Learner:
    def __init__(self, engine: Engine) -> None:
        engine.learn()
        self._engine = engine
        self._planner = Planner(engine.page_size)
        self._operators = 0
        self._resting_until = 0.0
        self._busy = threading.Lock()

    def after_operator(self) -> None:
        self._operators += 1
        if self._operators % _OPERATORS_PER_DRAIN != 0 or not self._busy.acquire(blocking=False):
            return
        try:
            self._planner.read(self._engine.drain())
            if self._engine.wants_plan and time.monotonic() >= self._resting_until:
                started = time.thread_time()
                self._planner.advise(self._engine)
                rest = (time.thread_time() - started) * _REST_PER_PLANNING_SECOND
                self._resting_until = time.monotonic() + rest
        finally:
            self._busy.release()
