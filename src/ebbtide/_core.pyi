import enum
from enum import IntEnum

# These are described in native/ledger/protocol.hpp.
HUGE_PAGE: int
JOB_VARIABLE: str
SMALLEST_MANAGED: int
SMALLEST_MEDIUM: int
STOPPED_PREFIX: str
STOPPED_STATUS: int

JOURNAL_BYTES: int
MAX_PLANNED_TICKS: int
MAX_PLANNED_USES: int
FLOOR_FRAMES: int
LONGEST_ROUND_NANOSECONDS: int

def smallest_ticking(page_size: int, /) -> int: ...
def budget_of(path: bytes, inode: int, /) -> int:
    """Returns the job's budget, or 0 if that ledger is gone."""

def format_job_reference(inode: int, smallest_managed: int, path: bytes, /) -> bytes: ...
def parse_job_reference(text: bytes, /) -> tuple[int, int, bytes] | None:
    """Returns what `format_job_reference` was given, or None if the text has another form."""

class EventKind(IntEnum):
    """The members are described in native/prediction/journal.hpp."""

    START = ...
    SPACE = ...
    ALLOCATE = ...
    FREE = ...
    RESIZE = ...
    READ = ...
    WRITE = ...
    FIRST_WRITE = ...
    ZERO = ...
    DISCARD = ...
    MAP_FILE = ...
    TICKS = ...
    SITE = ...
    END = ...

def codec_versions() -> dict[str, str | None]:
    """By the name of the library. None for one that does not load."""

class SubpageMethod(enum.Enum):
    USERFAULTFD = 0
    GUARDS = 1
    MAPPINGS = 2

def find_subpage_method(best: SubpageMethod) -> SubpageMethod:
    """The first that works in this process, from `best` on."""

class Compression(enum.Enum):
    NEVER = 0
    IF_FASTER = 1
    ALWAYS = 2

class Capabilities:
    def __init__(
        self, fill_rate: int, timers_never_interrupt_calls: bool, forks_copy_huge_pages: bool
    ) -> None: ...

class JobSettings:
    """The fields are described in native/ledger/layout.hpp."""

    max_budget: int
    page_size: int
    rows: int
    slots: int
    shares: int
    numa_node: int
    mapped_subpage_size: int
    max_mapped_subpages: int
    best_subpage_method: SubpageMethod
    splits_regardless: bool
    max_unpinned_frames: int
    max_transfer_pin_bytes: int
    shortest_round: int
    tracing: bool
    evicts_at_each_allocation: bool
    spills_to_page_cache: bool
    compression: Compression
    capabilities: Capabilities
    journals_path: bytes
    spill_path: bytes
    spill_directory: bytes
    direct_io_is_buffered: bool
    file_size_limits_slots: bool
    lock_files_path: bytes
    first_lock_file: int

class Inquiry:
    def begin(self) -> None: ...
    def ask(self) -> None: ...

    touched_bytes: int
    is_answered: bool
    block_bytes: int
    allocating_line: bytes
    waiting_line: bytes

class Ledger:
    def __init__(self, settings: JobSettings, /) -> None: ...
    def set_budget(self, budget: int, headroom: int) -> None: ...
    def take_peak_live_bytes(self) -> int: ...
    def fileno(self) -> int: ...
    def reap(self) -> None: ...
    def is_taken(self, row: int, /) -> bool: ...
    def monitor_thread(self, row: int, /) -> int: ...
    def process_id(self, row: int, /) -> int: ...
    def frame_bytes(self, row: int, /) -> int: ...
    def fixed_bytes(self, row: int, /) -> int: ...
    def heartbeat(self, row: int, /) -> int: ...
    def mappings(self, row: int, /) -> int: ...
    def limit_mappings(self, row: int, limit: int, /) -> None: ...
    def renew_heartbeat(self, row: int, /) -> None: ...
    def holds_what_others_need(self, row: int, /) -> bool: ...
    def begin_survey(self) -> None: ...
    def end_survey(self, unseen_bytes: int) -> None: ...
    def set_code_room(self, size: int, /) -> None: ...
    def owe_last_warning(self, is_owed: bool, /) -> None: ...
    def set_spill_capacity(self, size: int, /) -> None: ...

    counted_bytes: int
    resident_bytes: int
    shared_subpage_bytes: int
    stopped: bool
    stop_line: bytes
    preloaded: bool
    has_outsider: bool
    wants_last_warning: bool
    slots_ever: int
    slots_claimed: int
    live_bytes: int
    has_claims: bool
    shared_memory_added: int
    spill_capacity: int
    rows_ever: int
    inquiry: Inquiry
    processes: int
    faults: int
    stall_nanoseconds: int
    waiting_nanoseconds: int
    engine_nanoseconds: int
    spill_read_bytes: int
    spill_written_bytes: int
    compression_saved_bytes: int
    sampled_bytes: int
    codec_trials: list[tuple[int, int]]  # packed bytes and nanoseconds, for each method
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
