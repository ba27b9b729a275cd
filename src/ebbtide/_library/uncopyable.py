"""The base of objects that own a resource of one process, and so cannot be pickled or copied."""

from typing import NoReturn


class Uncopyable:
    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"an ebbtide.{type(self).__name__} cannot be pickled or copied")
