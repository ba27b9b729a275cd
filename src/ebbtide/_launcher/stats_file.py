"""Checks and writes the JSON file that --stats names."""

import contextlib
import errno
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ebbtide._base.console import Console, UsageError
from ebbtide._system.ulimits import blame_limit

FORMAT_VERSION = 1
_REFRESH_SECONDS = 0.5


def choose_stats_path(request: str | None, option: str) -> str | None:
    """Refuses a path that cannot be written. `option` is the flag or variable that gave it."""
    if request is None:
        return None
    path = os.path.realpath(os.path.expanduser(request))
    if problem := _why_unusable(Path(path)):
        raise UsageError(
            f"{option}: cannot write {request}: {problem}; "
            "name a file in a directory that exists and that you can write to"
        )
    return path


def _why_unusable(path: Path) -> str | None:
    draft = _draft_beside(path)
    try:
        if path.exists():
            if not path.is_file():
                return "it is not a regular file"
            path.open("a").close()
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        return error.strerror
    return None


def _draft_beside(path: Path) -> Path:
    return path.parent / f".ebbtide-stats-{os.urandom(6).hex()}"


class StatsFile:
    """Each write replaces the file atomically, so no reader ever sees half of one."""

    def __init__(self, path: Path, console: Console) -> None:
        self._path = path
        self._draft = _draft_beside(path)
        self._console = console
        self._failed = False
        self._writing = threading.Lock()

    @contextlib.contextmanager
    def kept_current(self, snapshot: Callable[[], Mapping[str, object]]) -> Iterator[None]:
        """Refreshes the file on a thread, since a busy disk must not delay the job's surveys."""
        done = threading.Event()

        def refresh() -> None:
            self.save(snapshot)
            while not done.wait(_REFRESH_SECONDS):
                self.save(snapshot)

        thread = threading.Thread(target=refresh)
        try:
            thread.start()
        except RuntimeError:
            limit = blame_limit(errno.EAGAIN)
            self._console.warning(f"{self._path} is written only at the job's end: {limit}")
        try:
            yield
        finally:
            done.set()
            if thread.is_alive():
                thread.join()
            self.save(snapshot)

    def save(self, snapshot: Callable[[], Mapping[str, object]]) -> None:
        with self._writing:
            self._write(snapshot())

    def _write(self, fields: Mapping[str, object]) -> None:
        try:
            with self._draft.open("x") as draft:
                print(
                    json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2), file=draft
                )
            self._draft.replace(self._path)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._draft.unlink()
            if not self._failed:
                self._failed = True
                self._console.warning(
                    f"cannot write {self._path}: {blame_limit(error.errno) or error.strerror}; "
                    "it may be out of date"
                )
