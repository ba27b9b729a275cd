"""The thread behind a stream on the host, or behind the moves of an accelerator's stream."""

import atexit
import threading
import traceback
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from ebbtide import _device
from ebbtide._base.errors import Closed, Error
from ebbtide._library.engine import Engine, Point

Task = Callable[[], object]

_running: set["Worker"] = set()
_unseen_failures: set["Worker"] = set()  # a stream may be dropped before its failure is raised


class Barrier:
    """A wait for another stream.

    It runs even after a failure, since the pool relies on the order.
    """

    def __init__(self, wait: Task) -> None:
        self._wait = wait

    def __call__(self) -> None:
        self._wait()


class Worker:
    """Runs tasks in order. After one has failed it skips the rest, which may need its results."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._progress = _device.HostQueue()
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._stopped = False
        self.awaited: Point | None = None  # what the running task waits for
        self._failure: tuple[int, BaseException] | None = None
        self._tasks_with_views: deque[int] = deque()  # their tickets
        engine.require_open()
        with engine.lock:
            if engine.closing:
                engine.refused("closed", 0, "", 0)
            self.number = engine.import_queue(self._progress)
            self.thread = threading.Thread(target=self._run, name="ebbtide stream", daemon=True)
            try:
                self.thread.start()
            except RuntimeError:
                engine.close_stream(self.number)
                raise
            engine.workers[self.number] = self
            _running.add(self)

    @property
    def added(self) -> int:
        return self._progress.added

    def add(self, task: Task, *, has_views: bool = False) -> None:
        self.raise_failure(self.added)
        with self._engine.lock:
            if self._stopped:
                raise Closed("the stream is closed")
            self._progress.add(self._tasks.put, task)
            if has_views:
                tickets = self._tasks_with_views
                while tickets and self._engine.reached(self.number, tickets[0], False):
                    tickets.popleft()
                tickets.append(self._engine.record(self.number))

    def wait_for_views(self) -> bool:
        """Waits for the first task that was given views, whose pins may end with it."""
        with self._engine.lock:
            if not self._tasks_with_views:
                return False
            ticket = self._tasks_with_views[0]
        self._engine.wait((self.number, ticket))
        with self._engine.lock:
            if self._tasks_with_views and self._tasks_with_views[0] == ticket:
                self._tasks_with_views.popleft()
        return True

    def raise_failure(self, tasks: int) -> None:
        """Raises if one of the first `tasks` has failed."""
        if self._failure is not None and self._failure[0] < tasks:
            with self._engine.lock:
                _unseen_failures.discard(self)
            cause = self._failure[1]
            raise Error(f"a task failed, and its stream has stopped: {cause!r}") from cause

    def stop(self) -> None:
        """Lets the queued tasks finish first. Does not wait."""
        if not self._engine.forked:
            with self._engine.lock:
                self.abandon()

    def abandon(self) -> None:
        """Stops the worker when nobody can add tasks any more.

        It takes no lock, because a finalizer calls it and may run in any thread.
        """
        self._stopped = True
        self._tasks.put(None)

    def close(self) -> None:
        if self.thread is threading.current_thread():
            raise Error("a task cannot close its own stream, which would be waiting for the task")
        self.stop()
        self.thread.join()
        if self in _unseen_failures:
            self.raise_failure(self.added)

    def synchronize(self) -> None:
        with self._engine.lock:
            point = None if self._stopped else (self.number, self._engine.record(self.number))
        if point is None:
            self.thread.join()
        else:
            self._engine.wait(point)

    def _run(self) -> None:
        finished = 0
        while (task := self._tasks.get()) is not None:
            try:
                if self._failure is None or isinstance(task, Barrier):
                    task()
            except BaseException as error:
                # views in those frames would keep their pins
                traceback.clear_frames(error.__traceback__)
                with self._engine.lock:
                    if self._failure is None:
                        self._failure = finished, error
                        _unseen_failures.add(self)
            del task
            finished += 1
            self._progress.finish()
            self._engine.drop_finished()
        with self._engine.lock:
            self._engine.close_stream(self.number)
            del self._engine.workers[self.number]
        _running.discard(self)


def raise_unseen_failure(engine: Engine | None = None) -> None:
    """Raises a failure not yet reported from that device's streams, or from any device's."""
    for worker in list(_unseen_failures):
        if engine in (None, worker._engine) and not worker._engine.forked:
            worker.raise_failure(worker.added)


@atexit.register
def _finish_queued_work() -> None:
    for worker in list(_running):
        worker.stop()
    for worker in list(_running):
        worker.thread.join()
    raise_unseen_failure()
