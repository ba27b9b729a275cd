// The handlers that carry every part of the preload across fork().
#pragma once

namespace ebbtide::preload {

// The first takes the locks in their order (engine/engine.hpp) and blocks signals. Each of the
// others undoes that. No handler of another library may run in between.
void prepare_fork();
void finish_fork_in_parent();
void finish_fork_in_child();

// This may call malloc, so it must follow the next allocator's own handler for the child.
void restart_threads_in_child();

}  // namespace ebbtide::preload
