// To the program, the guest's descriptors are not there: closing or changing one fails, closing a
// range skips them, and one whose number the program wants moves aside.
#pragma once

#include "preload/hook.hpp"

namespace ebbtide::preload {

// The number to give the kernel in the program's name: for one of ours, one that it will refuse.
int shielded(int number);

EXPORT(int, close, (int))
EXPORT(int, close_range, (unsigned, unsigned, int))
EXPORT(int, dup2, (int, int))
EXPORT(int, dup3, (int, int, int))

}  // namespace ebbtide::preload
