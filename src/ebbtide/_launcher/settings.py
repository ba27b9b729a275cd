"""A job's checked options, as the command line hands them to the launcher."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Settings:
    budget: int
    spill_dir: str
    spill_limit: int | None
    stats_path: str | None
    quiet: bool
    torture: bool
    numa_node: int | None = None
    trace_path: str | None = None
    compress: bool = True
    budget_request: str | None = None  # as the user wrote it
    farewell: list[str] | None = None  # the command for `say_farewell`

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))
