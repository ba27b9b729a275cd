#include "guest/heap.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstring>

#include "guest/guest.hpp"
#include "guest/python_lines.hpp"
#include "guest/report.hpp"
#include "pool/small_blocks.hpp"

namespace ebbtide::guest {
namespace {

// A page at each end stays empty, for reads that run over.
PoolConfig config_for(Address low, Address high, std::size_t page) {
  PoolConfig config;
  config.space = Range::between(low + page, high - page);
  return config;
}

// Arrays of round sizes that lie back to back would share their cache sets, element for element.
std::size_t with_colour(std::size_t size) {
  constexpr std::size_t kCacheWay = 4 * kKiB, kColour = 21 * kMinAlignment;
  return size % kCacheWay == 0 ? size + kColour : size;
}

std::int64_t signed_size(std::size_t size) { return static_cast<std::int64_t>(size); }

}  // namespace

Heap::Heap(Guest& guest)
    : guest_(guest),
      large_start_(guest.backend.space().start + guest.backend.space().size / 4),
      small_(config_for(guest.backend.space().start, large_start_, guest.page_size())),
      large_(config_for(large_start_, guest.backend.space().end(), guest.page_size())),
      admission_(guest.ledger, guest.residency.row(),
                 signed_size(kFloorFrames * guest.page_size())) {}

void* Heap::allocate(std::size_t size, std::size_t alignment, Kind kind) {
  if (size > arena().size) return nullptr;
  if (guest_.settings().torture) EngineCall()->offload_all();
  const bool is_small = is_small_block(size, guest_.page_size());
  Request request{};
  request.size = is_small || alignment > kMinAlignment ? size : with_colour(size);
  request.alignment = alignment;
  std::optional<Block> block;
  bool needs_keeper = false;
  Foresight& foresight = guest_.residency.foresight();
  const std::uint32_t site = foresight.is_tracing() ? prepare_to_trace() : 0;
  {
    const Locked locked(lock_);
    if (kind == Kind::kPromised && !admit(size)) return nullptr;
    request.tag = new_tag(kind);
    block = (is_small ? small_ : large_).allocate(request);
    if (!block) {
      admission_.change(0);
      return nullptr;
    }
    add(block->range, request.tag);
    foresight.allocated(block->range, site);
    needs_keeper = live_ > signed_size(2 * guest_.page_size());
  }
  if (needs_keeper) guest_.keeper.start();
  return bytes_at(block->range.start);
}

void* Heap::allocate_zeros(std::size_t size) {
  void* block = allocate(size, 1, Kind::kLazy);
  if (block == nullptr) return nullptr;
  const Range range{address_of(block), size};
  if (size < guest_.page_size() && guest_.residency.is_writable(range)) {
    std::memset(block, 0, size);
  } else {
    require(EngineCall()->zero(range));
  }
  // A page at either end may be writable already, and then no fault will report its first write.
  for (const Address end : {range.start, range.end() - 1}) {
    if (guest_.residency.is_writable({end, 1})) guest_.residency.promises().note_write(end);
  }
  return block;
}

void Heap::free(void* block) {
  const Address start = address_of(block);
  if (guest_.residency.foresight().is_tracing()) wait_for_journal();
  {
    const Locked locked(lock_);
    if (const std::optional<Block> freed = pool_at(start).free(start)) {
      guest_.residency.foresight().freed(freed->range);
      remove(freed->range, freed->tag);
      unwire(freed->range);
      return;
    }
  }
  abort_on_bad_pointer("free");
}

std::size_t Heap::size_of(void* block) {
  const Address start = address_of(block);
  {
    const Locked locked(lock_);
    if (const std::optional<Block> found = pool_at(start).find(start)) return found->range.size;
  }
  abort_on_bad_pointer("realloc");
}

bool Heap::resize_in_place(void* block, std::size_t size) {
  const Address start = address_of(block);
  const std::size_t old_size = size_of(block);
  if (size > arena().size) return false;
  if (start < large_start_ && !is_small_block(size, guest_.page_size())) return false;
  const Locked locked(lock_);
  if (size > old_size && !admit(size - old_size)) return false;
  const std::optional<Block> resized = pool_at(start).resize(start, size);
  if (!resized) {
    admission_.change(0);
    return false;
  }
  const Address old_end = start + old_size, new_end = resized->range.end();
  guest_.residency.foresight().trace(EventKind::kResize, resized->range);
  if (new_end > old_end) {
    const Range growth = Range::between(old_end, new_end);
    add(growth, resized->tag);
    if (!is_promised_as_bytes(resized->tag)) guest_.residency.promises().promise(growth);
  } else if (new_end < old_end) {
    const Range cut = Range::between(new_end, old_end);
    remove(cut, resized->tag);
    unwire(cut);
  }
  admission_.change(0);
  return true;
}

std::size_t Heap::size_of_large_block_at(Address address) {
  constexpr std::size_t kMostBlocks = 100'000;  // the search holds up every allocation
  // The keeper must not wait for a thread that is paused, or that waits for the keeper.
  const std::unique_lock locked(lock_, std::try_to_lock);
  std::size_t size = 0;
  if (!locked || large_.stats().live_blocks > kMostBlocks) return size;
  large_.for_each_block([&](const Block& block) {
    if (block.range.contains(address)) size = block.range.size;
  });
  return size;
}

std::optional<Range> Heap::reserve(std::size_t size) {
  Request request{};
  request.size = size;
  request.alignment = guest_.page_size();
  const Locked locked(lock_);
  request.tag = new_tag(Kind::kLazy);
  const std::optional<Block> block = large_.allocate(request);
  if (!block) return std::nullopt;
  return block->range;
}

void Heap::unreserve(Range reservation) {
  const Locked locked(lock_);
  large_.free(reservation.start);
}

void Heap::add_mapped(Range range, Range reservation) {
  const Locked locked(lock_);
  add(range, tag_of(reservation));
}

void Heap::remove_mapped(Range range, Range reservation) {
  const Locked locked(lock_);
  remove(range, tag_of(reservation));
}

Heap::Tag Heap::tag_of(Range reservation) const {
  const std::optional<Block> block = large_.find(reservation.start);
  return block ? block->tag : new_tag(Kind::kLazy);
}

void Heap::trace_mapped(Range range) {
  Foresight& foresight = guest_.residency.foresight();
  const std::uint32_t site = foresight.is_tracing() ? prepare_to_trace() : 0;
  const Locked locked(lock_);
  foresight.allocated(range, site);
}

void Heap::trace_unmapped(Range range) {
  if (guest_.residency.foresight().is_tracing()) wait_for_journal();
  const Locked locked(lock_);
  guest_.residency.foresight().freed(range);
}

std::uint32_t Heap::prepare_to_trace() {
  wait_for_journal();
  return current_site([](std::uint32_t site, std::string_view text) {
    guest().residency.foresight().trace_site(site, text);
  });
}

// A trace should be whole, so its writer gets time to catch up, unless it seems to be gone.
void Heap::wait_for_journal() {
  const Journal& journal = guest_.residency.foresight().journal();
  for (int waited = 0; journal.is_half_full(); ++waited) {
    if (waited == 2000) journal_is_stuck_ = true;
    if (journal_is_stuck_) return;
    sys::sleep(sys::kMillisecond);
  }
  if (journal_is_stuck_) journal_is_stuck_ = false;
}

// Refusing now gives a MemoryError; running out of disk later can only stop the job.
// The caller holds the lock, which is released only before another try.
bool Heap::admit(std::size_t size) {
  constexpr int kMostTries = 1000;  // a process can be paused in the middle of its request
  for (int tries = 0; tries < kMostTries; ++tries) {
    const Admission::Verdict verdict = admission_.ask(signed_size(size));
    if (verdict == Admission::Verdict::kGranted) return true;
    if (verdict == Admission::Verdict::kRefused && tries != 0) break;
    const Unlocked unlocked(lock_);
    if (verdict == Admission::Verdict::kContended) sys::sleep(sys::kMillisecond);
    EngineCall()->reap();
  }
  const std::int64_t in_memory = admission_.memory_bytes();
  const Unlocked unlocked(lock_);
  report_refused_allocation(size, promised_bytes(guest_.ledger), in_memory);
  return false;
}

void Heap::before_fork() {
  admission_.convert_to_pages([&] {
    for (const Pool* pool : {&small_, &large_}) {
      pool->for_each_block([&](const Block& block) {
        if (is_promised_as_bytes(block.tag)) guest_.residency.promises().promise(block.range);
      });
    }
  });
  ++forks_;
}

void Heap::start_child() {
  forks_before_birth_ = forks_;
  live_ = peak_ = 0;
  admission_.move_to(guest_.residency.row());
  forget_sites();
}

void Heap::add(Range range, Tag tag) {
  if (is_lazy(tag)) guest_.residency.promises().promise_when_written(range);
  guest_.residency.occupancy().occupy(range);
  count(signed_size(range.size), tag);
  allocations_.store(allocations() + 1, std::memory_order_relaxed);
  if (live_ > peak_) {
    peak_ = live_;
    raise_to(guest_.ledger.totals().peak_live_bytes, guest_.ledger.live_bytes());
  }
}

void Heap::remove(Range range, Tag tag) {
  guest_.residency.occupancy().release(range);
  guest_.residency.promises().release_dead(range);
  count(-signed_size(range.size), tag);
}

void Heap::count(std::int64_t bytes, Tag tag) {
  if (is_promised_as_bytes(tag)) admission_.change(bytes);
  if (is_inherited(tag)) return;
  live_ += bytes;
  guest_.residency.row().live_bytes.store(live_, std::memory_order_relaxed);
}

// Under the pool lock, so that no page comes back to life meanwhile.
void Heap::unwire(Range freed) {
  if (!guest_.residency.has_wires() || !guest_.residency.is_wired(freed)) return;
  const EngineCall engine;
  const std::size_t size = guest_.page_size();
  for (Address start = round_down(freed.start, size); start < freed.end(); start += size) {
    const Range page{start, size};
    if (!engine->is_wired(page)) continue;
    if (engine->occupancy().use((start - arena().start) / size).dead()) {
      require(engine->discard(page));
    } else if (const Range part = freed.overlap(page).inner(sys::page_size()); !part.empty()) {
      // The page stays wired for a neighbour. Undo what the program did to this part of it.
      require(status_of(sys::call(SYS_mmap, part.start, part.size, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                        Failure::kMapping));
    }
  }
}

}  // namespace ebbtide::guest
