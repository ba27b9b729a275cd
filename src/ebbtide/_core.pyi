JOURNAL_BYTES: int
MAX_PLANNED_TICKS: int
MAX_PLANNED_USES: int
FLOOR_FRAMES: int
LONGEST_ROUND_NANOSECONDS: int

def smallest_ticking(page_size: int, /) -> int: ...
def budget_of(path: bytes, inode: int, /) -> int:
    """0 if that ledger is gone."""

class Capabilities:
    def __init__(self, fill_rate: int, timers_spare_system_calls: bool) -> None: ...

class JobSettings:
    """The fields are described in native/ledger/layout.hpp."""

    max_budget: int
    page_size: int
    rows: int
    slots: int
    shares: int
    numa_node: int
    subpage_size: int
    max_subpages: int
    max_loose_frames: int
    max_transfer_pin_bytes: int
    shortest_round: int
    tracing: bool
    evicts_at_each_allocation: bool
    spills_to_page_cache: bool
    capabilities: Capabilities
    journals_path: bytes
    spill_path: bytes
    spill_directory: bytes

class Ledger:
    def __init__(self, settings: JobSettings, /) -> None: ...
    def set_budget(self, budget: int, headroom: int) -> None: ...
    def fileno(self) -> int: ...
    def reap(self) -> None: ...
    def is_taken(self, row: int, /) -> bool: ...
    def monitor_thread(self, row: int, /) -> int: ...
    def heartbeat(self, row: int, /) -> int: ...
    def mappings(self, row: int, /) -> int: ...
    def limit_mappings(self, row: int, most: int, /) -> None: ...
    def vouch_for(self, row: int, /) -> None: ...
    def holds_what_others_need(self, row: int, /) -> bool: ...
    def begin_survey(self) -> None: ...
    def end_survey(self, unseen_bytes: int) -> None: ...
    def set_spill_capacity(self, size: int, /) -> None: ...

    counted_bytes: int
    resident_bytes: int
    stopped: bool
    stop_line: bytes
    preloaded: bool
    slots_ever: int
    slots_claimed: int
    live_bytes: int
    has_claims: bool
    shared_memory_added: int
    rows_ever: int
    paging_block_bytes: int
    processes: int
    faults: int
    stall_nanoseconds: int
    spill_read_bytes: int
    spill_written_bytes: int
    peak_counted_bytes: int
    peak_live_bytes: int

class Journal:
    def __init__(self, path: bytes, index: int, /) -> None: ...
    def drain(self) -> bytes: ...
    def offer(self, first_tick: int, first_uses: bytes, uses: bytes, /) -> bool: ...

    wants_plan: bool
    lost_events: int

class Simulation:
    def __init__(self, start: int, size: int, page_size: int, frames: int) -> None: ...
    def set_frames(self, frames: int, /) -> None: ...
    def run(self, events: bytes, /) -> None: ...
    def drain(self) -> bytes: ...
    def offer(self, first_tick: int, first_uses: bytes, uses: bytes, /) -> bool: ...

    wants_plan: bool
    read_bytes: int
    written_bytes: int
