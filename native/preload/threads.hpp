// The starts and ends of the program's threads, each of which needs a signal stack.
#pragma once

namespace ebbtide::preload {

// Whether threads get signal stacks. It holds before our constructor has run, too.
bool is_in_job();
// Readies the calling thread, which libc made, for faults. Every such thread comes here, and only
// its first call counts. Not signal-safe.
void register_thread();

}  // namespace ebbtide::preload
