// Carrying the guest across fork().
#pragma once

#include "platform/sync.hpp"

namespace ebbtide::preload {

void install_fork_handlers();
// Held while the process joins the job, and across a fork.
Mutex& joining_lock();
// Changes in the child of each fork, where the parent's pins are void.
std::uint32_t fork_generation();

}  // namespace ebbtide::preload
