"""The base of objects that stand for something in one process."""

from typing import NoReturn


class Unique:
    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"an ebbtide.{type(self).__name__} cannot be pickled or copied")
