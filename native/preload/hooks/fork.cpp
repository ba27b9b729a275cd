// Registers our fork handlers, in the right place among those of other libraries.
#include "preload/process/fork.hpp"

#include <cstdlib>

#include "preload/hooks/startup.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {

using ForkHandler = void (*)();

// Other libraries' handlers may touch managed memory, so ours must lock last and unlock first.
// libc gives that place to whoever registers first, and other libraries start before we do.
HOOK(int, __register_atfork,
     (ForkHandler before, ForkHandler in_parent, ForkHandler in_child, void* library)) {
  static std::atomic<bool> ours_are_registered;
  if (!ours_are_registered.exchange(true)) {
    NEXT(__register_atfork)(prepare_fork, finish_fork_in_parent, finish_fork_in_child, nullptr);
  }
  return NEXT(__register_atfork)(before, in_parent, in_child, library);
}

void install_fork_handlers() {
  // This makes the next allocator start, and register its own handlers before the one below.
  void* volatile block = std::malloc(1);
  std::free(block);
  hook___register_atfork(nullptr, nullptr, restart_threads_in_child, nullptr);
}

}  // namespace ebbtide::preload
