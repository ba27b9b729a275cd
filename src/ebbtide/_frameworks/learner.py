"""Runs the planner for a device, on the program's own threads, between its operators."""

import threading

from ebbtide._library.engine import Engine
from ebbtide._planning.planner import Planner

_OPERATORS_PER_DRAIN = 8


class Learner:
    def __init__(self, engine: Engine) -> None:
        engine.learn()
        self._engine = engine
        self._planner = Planner(engine.page_size)
        self._operators = 0
        self._busy = threading.Lock()

    def after_operator(self) -> None:
        self._operators += 1
        if self._operators % _OPERATORS_PER_DRAIN != 0 or not self._busy.acquire(blocking=False):
            return
        try:
            self._planner.read(self._engine.drain())
            if self._engine.wants_plan:
                self._planner.advise_if_due(self._engine)
        finally:
            self._busy.release()
