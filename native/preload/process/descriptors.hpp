// Hides the engine's descriptors from the program. All of this is signal-safe.
#pragma once

#include <array>

namespace ebbtide::preload {

// In ascending order. Each is -1 if it is not open, as in a process that has not joined.
std::array<int, 4> own_descriptors();

// The number to give the kernel in the program's name. For one of ours it is -1, so that the call
// fails as if the descriptor were not open.
int unless_ours(int number);

// Before dup2(): if `target` is one of ours, this moves it to another number. False, with errno
// set, if there is none to move to.
bool vacate_descriptor(int source, int target);

}  // namespace ebbtide::preload
