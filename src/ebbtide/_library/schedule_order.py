"""Orders the steps of a replay that run on different streams."""

from collections.abc import Hashable

from ebbtide._library.schedule import Step
from ebbtide._library.streams import Event, Stream


class StreamOrder:
    """A step waits for the last write of each key that it uses, and for the reads that it ends."""

    def __init__(self) -> None:
        self._writes: dict[Hashable, tuple[Stream, Event]] = {}
        self._reads: dict[Hashable, dict[Stream, Event]] = {}  # since that write

    def before(self, step: Step, stream: Stream) -> None:
        earlier = [self._writes[key] for key in step.read + step.write if key in self._writes]
        for key in step.write:
            earlier += self._reads.get(key, {}).items()
        for event in dict.fromkeys(event for other, event in earlier if other is not stream):
            stream.wait(event)

    def after(self, step: Step, stream: Stream) -> None:
        event = stream.record()
        for key in step.read:
            self._reads.setdefault(key, {})[stream] = event
        for key in step.write:
            self._writes[key] = stream, event
            self._reads.pop(key, None)

    def forget(self, key: Hashable) -> None:
        """For a freed buffer. The pool orders the next use of its memory."""
        self._writes.pop(key, None)
        self._reads.pop(key, None)
