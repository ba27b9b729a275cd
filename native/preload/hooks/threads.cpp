// The calls that start threads. Each new thread gets its signal stack before it runs any of the
// program's code.

#include "preload/signals/threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <threads.h>

#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/memory/anonymous_access.hpp"
#include "preload/memory/pins.hpp"
#include "preload/signals/masks.hpp"
#include "preload/signals/stacks.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

template <class Result>
SignalStack* reserve_for(Result (*body)(void*), void* argument) {
  SignalStack* stack = SignalStack::reserve();
  if (stack == nullptr) return nullptr;
  stack->body = reinterpret_cast<void*>(body);
  stack->argument = argument;
  stack->seemingly_blocked = seemingly_blocked();
  return stack;
}

template <class Result>
Result run_body(const SignalStack& stack) {
  return reinterpret_cast<Result (*)(void*)>(stack.body)(stack.argument);
}

template <class Result>
Result start_libc_thread(void* reserved) {
  auto* stack = static_cast<SignalStack*>(reserved);
  stack->install();
  unblock_inherited_signals(stack->seemingly_blocked);
  register_thread();
  return run_body<Result>(*stack);
}

// Its thread-local variables are its creator's, or none of libc's at all.
int start_cloned_thread(void* reserved) {
  auto* stack = static_cast<SignalStack*>(reserved);
  stack->install();
  return run_body<int>(*stack);
}

}  // namespace

HOOK(int, pthread_create,
     (pthread_t * thread, const pthread_attr_t* attributes, void* (*body)(void*), void* argument)) {
  if (!expects_job()) return NEXT(pthread_create)(thread, attributes, body, argument);
  const Pins pins(attributes, sizeof *attributes);  // libc reads them with signals blocked
  SignalStack* stack = reserve_for(body, argument);
  if (stack == nullptr) return EAGAIN;
  const int error = NEXT(pthread_create)(thread, attributes, start_libc_thread<void*>, stack);
  if (error != 0) stack->release();
  // The hooks of mmap() may start no thread, and a program with its own allocator may call no
  // other.
  if (error == 0 && anonymous::has_zone()) budget_monitor().start();
  return error;
}

HOOK(int, thrd_create, (thrd_t * thread, thrd_start_t body, void* argument)) {
  if (!expects_job()) return NEXT(thrd_create)(thread, body, argument);
  SignalStack* stack = reserve_for(body, argument);
  if (stack == nullptr) return thrd_nomem;
  const int result = NEXT(thrd_create)(thread, start_libc_thread<int>, stack);
  if (result != thrd_success) stack->release();
  return result;
}

HOOK(int, clone,
     (int (*body)(void*), std::byte* top, int flags, void* argument, pid_t* parent_id,
      void* storage, pid_t* child_id)) {
  constexpr std::size_t kUsualStack = 1 * kMiB;  // only the top of the stack is known
  if (is_managed(top - 1) && !wire(top - kUsualStack, kUsualStack, "a child's stack")) {
    return fail(ENOMEM);
  }
  // Any other child inherits the signal stack: it has a copy, or its parent waits for it.
  if ((flags & (CLONE_VM | CLONE_VFORK)) != CLONE_VM || body == nullptr || !expects_job()) {
    return NEXT(clone)(body, top, flags, argument, parent_id, storage, child_id);
  }
  SignalStack* stack = reserve_for(body, argument);
  if (stack == nullptr) return fail(ENOMEM);
  const int child =
      NEXT(clone)(start_cloned_thread, top, flags, stack, parent_id, storage, child_id);
  if (child == -1) stack->release();
  return child;
}

}  // namespace ebbtide::preload
