class Ledger:
    def __init__(
        self,
        *,
        budget: int,
        headroom: int,
        page_size: int,
        rows: int,
        slots: int,
        shares: int,
        numa_node: int,
        torture: bool,
        spill_path: bytes,
        spill_directory: bytes,
    ) -> None: ...
    def fileno(self) -> int: ...
    def reap(self) -> None: ...
    def begin_survey(self) -> None: ...
    def end_survey(self, unseen_bytes: int) -> None: ...
    def set_spill_capacity(self, size: int, /) -> None: ...

    counted_bytes: int
    resident_bytes: int
    stopped: bool
    stop_line: bytes
    preloaded: bool
    slots_ever: int
    processes: int
    faults: int
    stall_nanoseconds: int
    spill_read_bytes: int
    spill_written_bytes: int
    peak_counted_bytes: int
    peak_live_bytes: int
