// Tells the launcher which block a thrashing job waits for, and the Python lines behind it.
//
// Python's frames may be paged out themselves, so a fault only notes who waited. A short-lived
// thread then reads the frames, while it holds no lock.
#pragma once

#include "base/units.hpp"

namespace ebbtide::preload {

// For a thread that has just waited for this address to be read. Signal-safe.
void note_wait(Address address);

// Only the budget monitor's thread calls this. It does not wait for the answer.
void answer_inquiry_if_due();

}  // namespace ebbtide::preload
