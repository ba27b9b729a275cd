"""Judges whether a job has held to a budget that can change."""


class BudgetRecord:
    """A job is over a lowered budget until it has shrunk, but that is not remembered against it."""

    def __init__(self, budget: int) -> None:
        self.highest = self._budget = budget
        self._is_shrinking = self._was_exceeded = False

    def change(self, budget: int, *, peak_bytes: int) -> None:
        """Only a later survey can show that the job is within a lowered budget."""
        self._was_exceeded |= peak_bytes > self.highest
        self._is_shrinking |= budget < self._budget
        self._budget = budget
        self.highest = max(self.highest, budget)

    def observe(self, job_bytes: int, *, previous_bytes: int) -> None:
        """One survey can count memory twice, so it takes two in a row to break the budget."""
        if job_bytes <= self._budget:
            self._is_shrinking = False
        elif previous_bytes > self._budget and not self._is_shrinking:
            self._was_exceeded = True

    def is_held(self, peak_bytes: int) -> bool:
        return peak_bytes <= self.highest and not (self._was_exceeded or self._is_shrinking)
