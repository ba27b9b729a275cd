"""The result of one check."""

import enum
from dataclasses import dataclass
from typing import Self

from ebbtide._base.console import UsageError


class Verdict(enum.StrEnum):
    OK = "ok"
    WARNING = "warning"  # `run` works, but slowly or at a risk
    ERROR = "error"  # `run` would not work


@dataclass(frozen=True)
class Finding:
    topic: str
    verdict: Verdict
    detail: str
    remedy: str | None = None

    @classmethod
    def ok(cls, topic: str, detail: str) -> Self:
        return cls(topic, Verdict.OK, detail)

    @classmethod
    def warning(cls, topic: str, detail: str, remedy: str) -> Self:
        return cls(topic, Verdict.WARNING, detail, remedy)

    @classmethod
    def error(cls, topic: str, detail: str, remedy: str) -> Self:
        return cls(topic, Verdict.ERROR, detail, remedy)

    @classmethod
    def refusal(cls, topic: str, error: UsageError) -> Self:
        """Splits the message that `run` itself would print into its cause and its remedy."""
        detail, _, remedy = str(error).rpartition("; ")
        return cls.error(topic, detail or remedy, remedy)
