// The start and the end of a thread that libc made. Each needs a signal stack and a growth timer.
#pragma once

namespace ebbtide::preload {

// Readies the calling thread for faults, and arranges for the clean-up at its end. Every such
// thread comes here, and only its first call counts. Not signal-safe.
void register_thread();

}  // namespace ebbtide::preload
