#include "preload/signal_stacks.hpp"

#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sysexits.h>

#include <array>
#include <span>

#include "platform/memory.hpp"
#include "platform/sync.hpp"
#include "platform/text.hpp"
#include "preload/signals.hpp"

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

stack_t installed_stack() {
  stack_t installed{};
  sys::call(SYS_sigaltstack, nullptr, &installed);
  return installed;
}

int own_thread() { return static_cast<int>(sys::gate(SYS_gettid)); }

// The process may not have joined the job, so this cannot go through the ledger.
[[noreturn]] void stop_without_stack() {
  Text line;
  line << "ebbtide: stopped: the kernel refused a memory mapping of " << Bytes{stride()}
       << " for a thread's signal stack. Raise ulimit -v or vm.max_map_count.";
  line.print_line();
  while (true) sys::call(SYS_exit_group, EX_IOERR);
}

}  // namespace

SignalStack* SignalStack::reserve() {
  while (true) {
    const std::size_t count = batch_count();
    if (SignalStack* stack = take_free()) return stack;
    if (!reclaims_enough() && !add_batch(count)) return take_free();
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
        // This kind of guard needs no mapping of its own. Before Linux 6.13 we go without.
        constexpr int kInstallGuard = 102;
        const Range guard{stacks_of(batch).start + index * stride(), sys::page_size()};
        sys::call(SYS_madvise, guard.start, guard.size, kInstallGuard);
        stack.range_ = {guard.end(), stride() - guard.size};
      }
      stack.programs = {};
      stack.is_moving_frame = false;
      return &stack;
    }
  }
  return nullptr;
}

// A search costs a system call for each stack, so one that frees few must not be repeated soon.
bool SignalStack::reclaims_enough() {
  if (is_vfork_child()) return false;  // the records name its parent's threads
  std::size_t all = 0, free = 0;
  for_each_stack([&](SignalStack& stack) {
    int thread = stack.thread_;
    if (thread > 0 && sys::call(SYS_tkill, thread, 0) == -ESRCH) {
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
  if (const stack_t installed = installed_stack(); installed.ss_size != 0) return find(installed);
  const SignalsBlocked blocked;
  // A thread that removed its stack past our hooks gets the same one back.
  SignalStack* stack = nullptr;
  const int thread = own_thread();
  for_each_stack([&](SignalStack& each) {
    if (each.thread_ == thread) stack = &each;
  });
  if (stack == nullptr) stack = reserve();
  if (stack == nullptr) stop_without_stack();
  stack->install();
  return stack;
}

void SignalStack::keep_only_callers() {
  const SignalStack* callers = find(installed_stack());
  for_each_stack([&](SignalStack& stack) {
    if (&stack == callers) {
      stack.thread_ = own_thread();
    } else if (stack.thread_ != kFree) {
      stack.trim();
      stack.release();
    }
  });
}

// Not through sys::call, since a thread made by clone() may have no errno of its own.
void SignalStack::install() {
  thread_ = own_thread();
  const stack_t stack = for_kernel();
  sys::gate(SYS_sigaltstack, &stack, nullptr);
}

bool SignalStack::is_callers() const { return thread_ == own_thread(); }

void SignalStack::release() { thread_ = kFree; }

void SignalStack::trim() const { sys::call(SYS_madvise, range_.start, range_.size, MADV_DONTNEED); }

}  // namespace ebbtide::preload
