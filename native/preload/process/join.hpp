// Joining the job: this builds the engine, the budget monitor, the heap and the regions. It is put
// off until the first managed block or large growth, so that small programs never pay for it.
#pragma once

#include "platform/sync.hpp"
#include "preload/engine/arena.hpp"

namespace ebbtide::preload {

// The slow path of join().
bool try_to_join();
// False if there is no job, or if it cannot be joined. It calls no malloc, and is signal-safe.
inline bool join() { return has_joined() || try_to_join(); }

// Held while the process joins the job, and across a fork.
Mutex& join_lock();

}  // namespace ebbtide::preload
