#include "preload/memory/heap.hpp"

#include <cstdlib>
#include <cstring>

#include "platform/memory.hpp"
#include "pool/small_blocks.hpp"
#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/failures.hpp"
#include "preload/memory/block_lines.hpp"
#include "preload/python/lines.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

constinit BlockLines block_lines;

// A page at each end stays empty, for code that reads past the end of a block.
PoolConfig config_for(Address low, Address high, std::size_t page) {
  PoolConfig config;
  config.space = Range::between(low + page, high - page);
  return config;
}

// Cache colouring: without this padding, arrays of round sizes that lie back to back would use the
// same cache sets, element for element.
std::size_t with_padding(std::size_t size) {
  constexpr std::size_t kCacheWay = 4 * kKiB, kPadding = 21 * kMinAlignment;
  return size % kCacheWay == 0 ? size + kPadding : size;
}

std::int64_t signed_size(std::size_t size) { return static_cast<std::int64_t>(size); }

}  // namespace

void abort_on_bad_pointer(const char* call) {
  Text line;
  line << kMessagePrefix << call << "(): invalid pointer or double free";
  line.print_line();
  std::abort();
}

Heap::Heap(Engine& engine)
    : ledger_(engine.ledger),
      residency_(engine.residency),
      page_size_(engine.page_size()),
      evicts_at_each_allocation_(engine.settings().evicts_at_each_allocation),
      slabs_start_(engine.backend.space().start + engine.backend.space().size / 8),
      large_start_(engine.backend.space().start + engine.backend.space().size / 4),
      small_(config_for(engine.backend.space().start, slabs_start_, page_size_)),
      slabs_(config_for(slabs_start_, large_start_, page_size_)),
      large_(config_for(large_start_, engine.backend.space().end(), page_size_)),
      admission_(ledger_, residency_.row(), signed_size(kFloorFrames * page_size_)) {}

void* Heap::allocate(std::size_t size, std::size_t alignment, Kind kind) {
  if (size > arena().size) return nullptr;
  const bool is_small = is_small_block(size, page_size_);
  Request request{};
  request.size = is_small || alignment > kMinAlignment ? size : with_padding(size);
  request.alignment = alignment;
  return place(is_small ? small_ : large_, request, size, kind);
}

void* Heap::allocate_slab(std::size_t size, std::size_t alignment) {
  void* slab = place(slabs_, {.size = size, .alignment = alignment}, size, Kind::kLazy);
  if (slab == nullptr) return nullptr;
  const Locked locked(lock_);
  residency_.promises().promise({address_of(slab), size});
  return slab;
}

// `size` is what the program asked for, without padding.
void* Heap::place(Pool& pool, Request request, std::size_t size, Kind kind) {
  if (evicts_at_each_allocation_) EngineCall()->offload_all();
  std::optional<Block> block;
  Prediction& prediction = residency_.prediction();
  const std::uint32_t site = prediction.is_tracing() ? prepare_to_trace() : 0;
  // Only blocks that are large for the budget can make a job thrash by themselves.
  constexpr std::int64_t kNamedBlocksPerBudget = 64;
  const Address thread = note_python_thread();
  std::optional<PythonLine> line;
  if (signed_size(size) >= ledger_.budget() / kNamedBlocksPerBudget) line = users_line(thread);
  {
    const Locked locked(lock_);
    if (kind == Kind::kPromised && !admit(size)) return nullptr;
    request.tag = new_tag(kind);
    block = pool.allocate(request);
    if (!block && &pool != &large_) block = large_.allocate(request);
    if (!block) {
      admission_.change(0);
      return nullptr;
    }
    add(block->range, request.tag);
    if (line) block_lines.add(block->range, *line);
    prediction.allocated(block->range, site);
  }
  if (needs_monitor()) budget_monitor().start();
  return bytes_at(block->range.start);
}

bool Heap::needs_monitor() const {
  return residency_.row().live_bytes.load(std::memory_order_relaxed) > signed_size(2 * page_size_);
}

void* Heap::allocate_zeros(std::size_t size) {
  void* block = allocate(size, 1, Kind::kLazy);
  if (block == nullptr) return nullptr;
  const Range range{address_of(block), size};
  if (size < page_size_ && residency_.is_writable(range)) {
    std::memset(block, 0, size);
  } else {
    require(EngineCall()->zero(range));
  }
  // A page at either end may be writable already, and then no fault will report its first write.
  const Locked locked(lock_);
  for (const Address end : {range.start, range.end() - 1}) {
    if (residency_.is_writable({end, 1})) residency_.promises().note_write(end);
  }
  return block;
}

void Heap::free(void* block) {
  const Address start = address_of(block);
  if (residency_.prediction().is_tracing()) wait_for_journal();
  {
    const Locked locked(lock_);
    if (const std::optional<Block> freed = pool_at(start).free(start)) {
      residency_.prediction().freed(freed->range);
      remove(freed->range, freed->tag);
      block_lines.remove(start);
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
  if (start < large_start_ && !is_small_block(size, page_size_)) return false;
  const Locked locked(lock_);
  if (size > old_size && !admit(size - old_size)) return false;
  const std::optional<Block> resized = pool_at(start).resize(start, size);
  if (!resized) {
    admission_.change(0);
    return false;
  }
  const Address old_end = start + old_size, new_end = resized->range.end();
  residency_.prediction().trace(EventKind::kResize, resized->range);
  if (new_end > old_end) {
    const Range growth = Range::between(old_end, new_end);
    add(growth, resized->tag);
    if (!is_promised_as_bytes(resized->tag)) residency_.promises().promise(growth);
  } else if (new_end < old_end) {
    const Range tail = Range::between(new_end, old_end);
    remove(tail, resized->tag);
    unwire(tail);
  }
  admission_.change(0);
  return true;
}

Heap::Origin Heap::origin_of(Address address) {
  constexpr std::size_t kMaxBlocks = 100'000;  // the search holds up every allocation
  const Locked locked(lock_);
  Origin origin{};
  if (large_.stats().live_blocks > kMaxBlocks) return origin;
  large_.for_each_block([&](const Block& block) {
    if (block.range.contains(address)) {
      origin = {block.range.size, block_lines.find(block.range.start)};
    }
  });
  return origin;
}

std::optional<Range> Heap::reserve(std::size_t size) {
  Request request{};
  request.size = size;
  request.alignment = page_size_;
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

Heap::Tag Heap::add_touched(Range page) {
  const Locked locked(lock_);
  const Tag tag = new_tag(Kind::kLazy);
  add(page, tag);
  return tag;
}

void Heap::remove_touched(Range page, Tag tag) {
  const Locked locked(lock_);
  remove(page, tag);
}

Heap::Tag Heap::tag_of(Range reservation) const {
  const std::optional<Block> block = large_.find(reservation.start);
  return block ? block->tag : new_tag(Kind::kLazy);
}

void Heap::trace_mapped(Range range) {
  Prediction& prediction = residency_.prediction();
  const std::uint32_t site = prediction.is_tracing() ? prepare_to_trace() : 0;
  const Locked locked(lock_);
  prediction.allocated(range, site);
}

void Heap::trace_unmapped(Range range) {
  if (residency_.prediction().is_tracing()) wait_for_journal();
  const Locked locked(lock_);
  residency_.prediction().freed(range);
}

std::uint32_t Heap::prepare_to_trace() {
  wait_for_journal();
  return current_site([](std::uint32_t site, std::string_view text) {
    engine().residency.prediction().trace_site(site, text);
  });
}

// A trace should lose no event, so the launcher gets time to empty the journal, unless it seems to
// be gone.
void Heap::wait_for_journal() {
  constexpr int kMaxMilliseconds = 2000;
  const Journal& journal = residency_.prediction().journal();
  for (int waited = 0; journal.is_half_full(); ++waited) {
    if (waited == kMaxMilliseconds) journal_is_stuck_ = true;
    if (journal_is_stuck_) return;
    sys::sleep(sys::kMillisecond);
  }
  if (journal_is_stuck_) journal_is_stuck_ = false;
}

// Refusing now gives a MemoryError; running out of disk later can only stop the job.
// The caller holds the lock, which is released only before another try.
bool Heap::admit(std::size_t size) {
  constexpr int kMaxTries = 1000;  // a process can be paused in the middle of its request
  for (int tries = 0; tries < kMaxTries; ++tries) {
    const Admission::Verdict verdict = admission_.ask(signed_size(size));
    if (verdict == Admission::Verdict::kGranted) return true;
    if (verdict == Admission::Verdict::kRefused && tries != 0) break;
    const Unlocked unlocked(lock_);
    if (verdict == Admission::Verdict::kContended) sys::sleep(sys::kMillisecond);
    EngineCall()->reap();
  }
  const std::int64_t in_memory = admission_.memory_bytes();
  const Unlocked unlocked(lock_);
  report_refused_allocation(size, promised_bytes(ledger_), in_memory);
  return false;
}

void Heap::before_fork() {
  admission_.convert_to_pages([&] {
    for (const Pool* pool : {&small_, &large_}) {
      pool->for_each_block([&](const Block& block) {
        if (is_promised_as_bytes(block.tag)) residency_.promises().promise(block.range);
      });
    }
  });
  ++forks_;
}

void Heap::after_fork_in_child() {
  inherited_forks_ = forks_;
  live_ = peak_ = trough_ = 0;
  admission_.move_to(residency_.row());
  forget_sites();
}

void Heap::add(Range range, Tag tag) {
  if (is_lazy(tag)) residency_.promises().promise_when_written(range);
  residency_.occupancy().occupy(range);
  count(signed_size(range.size), tag);
  allocations_.store(allocations() + 1, std::memory_order_relaxed);
  // The launcher can reset the job's peak, so a rise that sets no record is reported too.
  if (live_ > peak_ || live_ > trough_ + signed_size(kMiB)) {
    peak_ = std::max(peak_, live_);
    trough_ = live_;
    raise_to(ledger_.totals().peak_live_bytes, ledger_.live_bytes());
  }
}

void Heap::remove(Range range, Tag tag) {
  residency_.occupancy().release(range);
  residency_.promises().release_free(range);
  count(-signed_size(range.size), tag);
}

void Heap::count(std::int64_t bytes, Tag tag) {
  if (is_promised_as_bytes(tag)) admission_.change(bytes);
  if (is_inherited(tag)) return;
  live_ += bytes;
  trough_ = std::min(trough_, live_);
  residency_.row().live_bytes.store(live_, std::memory_order_relaxed);
}

// The caller holds the pool lock, so that no free page gets a new block meanwhile.
void Heap::unwire(Range freed) {
  if (!residency_.has_wires() || !residency_.is_wired(freed)) return;
  const EngineCall residency;
  for (Address start = round_down(freed.start, page_size_); start < freed.end();
       start += page_size_) {
    const Range page{start, page_size_};
    if (!residency->is_wired(page)) continue;
    if (residency->occupancy().use((start - arena().start) / page_size_).is_free()) {
      require(residency->discard(page));
    } else if (const Range part = freed.overlap(page).inner(sys::page_size()); !part.empty()) {
      // The page stays wired for a neighbour. Undo what the program did to this part of it.
      constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
      require(status_of(sys::map(part, sys::kReadWrite, kFlags), Failure::kMapping));
    }
  }
}

}  // namespace ebbtide::preload
