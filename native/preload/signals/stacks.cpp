#include "preload/signals/stacks.hpp"

#include <sys/auxv.h>

#include <array>
#include <span>

#include "ledger/protocol.hpp"
#include "platform/memory.hpp"
#include "platform/process.hpp"
#include "platform/signals.hpp"
#include "platform/sync.hpp"
#include "platform/text.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

// Stacks come in batches of one mapping each, and every batch is twice the size of the last. A
// batch holds its records and then its stacks, each above a guard page.
constexpr std::size_t kFirstBatch = 4;
std::array<std::atomic<SignalStack*>, 22> batches;

std::size_t count_in(std::size_t batch) { return kFirstBatch << batch; }

std::size_t stride() {
  // Only touched pages cost memory. The kernel's frames grow with the registers, as with AMX, and
  // one can interrupt another.
  constexpr std::size_t kForHandlers = 256 * kKiB;
  constexpr unsigned long kFrameSize = 51;  // AT_MINSIGSTKSZ, which older headers lack
  static std::atomic<std::size_t> known;
  if (known == 0) {
    const sys::KeepErrno keep;
    known = round_up(kForHandlers + 4 * getauxval(kFrameSize), sys::page_size());
  }
  return known;
}

std::size_t records_size(std::size_t batch) {
  return round_up(count_in(batch) * sizeof(SignalStack), sys::page_size());
}

Range stacks_of(std::size_t batch) {
  return {address_of(batches[batch].load()) + records_size(batch), count_in(batch) * stride()};
}

std::size_t batch_count() {
  std::size_t count = 0;
  while (count < batches.size() && batches[count] != nullptr) ++count;
  return count;
}

bool add_batch(std::size_t batch) {
  if (batch == batches.size()) return false;
  const std::size_t size = records_size(batch) + count_in(batch) * stride();
  auto* added = static_cast<SignalStack*>(sys::map_private(size));
  if (added == nullptr) return false;
  SignalStack* none = nullptr;
  if (!batches[batch].compare_exchange_strong(none, added)) sys::unmap(added, size);
  return true;
}

template <class Visit>
void for_each_stack(Visit visit) {
  for (std::size_t batch = 0, count = batch_count(); batch < count; ++batch) {
    for (SignalStack& stack : std::span(batches[batch].load(), count_in(batch))) visit(stack);
  }
}

// The process may not have joined the job, so this cannot go through the ledger.
[[noreturn]] void stop_without_stack() {
  Text line;
  line << kStoppedPrefix << "the kernel refused a memory mapping of " << Bytes{stride()}
       << " for a thread's signal stack. Raise ulimit -v or vm.max_map_count.";
  line.print_line();
  sys::exit_process(kStoppedStatus);
}

}  // namespace

SignalStack* SignalStack::reserve() {
  while (true) {
    const std::size_t count = batch_count();
    if (SignalStack* stack = take_free()) return stack;
    if (!reclaim() && !add_batch(count)) return take_free();
  }
}

SignalStack* SignalStack::take_free() {
  for (std::size_t batch = 0, count = batch_count(); batch < count; ++batch) {
    for (std::size_t index = 0; index < count_in(batch); ++index) {
      SignalStack& stack = batches[batch].load()[index];
      int free = kFree;
      if (stack.thread_ != kFree || !stack.thread_.compare_exchange_strong(free, kReserved)) {
        continue;
      }
      if (stack.range_.empty()) {
        // This kind of guard needs no mapping of its own. Before Linux 6.13 there is no guard.
        constexpr int kInstallGuard = 102;
        const Range guard{stacks_of(batch).start + index * stride(), sys::page_size()};
        sys::advise(guard, kInstallGuard);
        stack.range_ = {guard.end(), stride() - guard.size};
      }
      stack.program_stack = {};
      stack.is_moving_frame = false;
      return &stack;
    }
  }
  return nullptr;
}

// Frees the stacks of threads that have ended, and says whether over a quarter of all are now free.
// A search costs a system call for each stack, so one that frees few must not be repeated soon.
bool SignalStack::reclaim() {
  if (is_vfork_child()) return false;  // the records name its parent's threads
  std::size_t all = 0, free = 0;
  for_each_stack([&](SignalStack& stack) {
    int thread = stack.thread_;
    if (thread > 0 && sys::thread_has_ended(thread)) {
      stack.thread_.compare_exchange_strong(thread, kFree);
    }
    ++all;
    free += stack.thread_ == kFree ? 1 : 0;
  });
  return 4 * free > all;
}

SignalStack* SignalStack::find(const stack_t& installed) {
  const Address start = address_of(installed.ss_sp);
  for (std::size_t batch = 0, count = batch_count(); batch < count; ++batch) {
    const Range stacks = stacks_of(batch);
    if (stacks.contains(start)) return &batches[batch].load()[(start - stacks.start) / stride()];
  }
  return nullptr;
}

SignalStack* SignalStack::ensure() {
  if (const stack_t installed = sys::signal_stack(); installed.ss_size != 0) return find(installed);
  const SignalsBlocked blocked;
  // A thread that removed its stack by a raw call gets the same one back.
  SignalStack* stack = nullptr;
  const int thread = sys::bare_thread_id();
  for_each_stack([&](SignalStack& each) {
    if (each.thread_ == thread) stack = &each;
  });
  if (stack == nullptr) stack = reserve();
  if (stack == nullptr) stop_without_stack();
  stack->install();
  return stack;
}

void SignalStack::release_others() {
  const SignalStack* callers = find(sys::signal_stack());
  for_each_stack([&](SignalStack& stack) {
    if (&stack == callers) {
      stack.thread_ = sys::bare_thread_id();
    } else if (stack.thread_ != kFree) {
      stack.trim();
      stack.release();
    }
  });
}

// This must not touch errno, since a thread made by clone() may have none of its own.
void SignalStack::install() {
  thread_ = sys::bare_thread_id();
  sys::set_signal_stack(for_kernel());
}

bool SignalStack::belongs_to_caller() const { return thread_ == sys::bare_thread_id(); }

void SignalStack::release() { thread_ = kFree; }

void SignalStack::trim() const { sys::advise(range_, MADV_DONTNEED); }

}  // namespace ebbtide::preload
