// Starting programs. Their arguments must reach the kernel, and they must join the job even if
// they are given an environment of their own.
#pragma once

#include "preload/hook.hpp"

namespace ebbtide::preload {

void remember_preload();

EXPORT(int, execve, (const char*, char* const*, char* const*))
EXPORT(int, execveat, (int, const char*, char* const*, char* const*, int))

}  // namespace ebbtide::preload
