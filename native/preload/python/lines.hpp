// Names the Python line that a thread is at, for traces and warnings.
//
// A site's text is UTF-8 with no NUL. It has one or two lines of "FILE\tLINE\tFUNCTION": the
// innermost frame outside site-packages and the standard library, and the innermost of all. If they
// are the same, or there is no frame of the first kind, only the last is there.
//
// Reading a line may fault, so call these without the pool lock or the residency lock. Only
// noted_python_thread() is signal-safe.
#pragma once

#include <cstdint>
#include <string_view>

#include "ledger/layout.hpp"

namespace ebbtide::preload {

using DefineSite = void (*)(std::uint32_t site, std::string_view text);

// The calling thread's site, counted from 1, or 0 if unknown. Needs no GIL, and calls no malloc.
// `define` is called once for each site, under the sites lock, before any thread gets its number.
std::uint32_t current_site(DefineSite define);

// The calling thread's state in the interpreter, or 0 if it runs no Python.
Address note_python_thread();
// The state that the calling thread last noted. A library's worker has none, and gets the main
// thread's, which has most likely called the library.
Address noted_python_thread();
// The first line of that thread's site.
PythonLine users_line(Address thread);

// For a forked child, while it has one thread: sites are numbered and defined afresh.
void forget_sites();

}  // namespace ebbtide::preload
