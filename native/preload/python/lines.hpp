// Names the Python line that is allocating, for traces.
//
// A site's text is UTF-8 with no NUL. It has one or two lines of "FILE\tLINE\tFUNCTION": the
// innermost frame outside site-packages and the standard library, and the innermost of all. If they
// are the same, or there is no frame of the first kind, only the last is there.
//
// It takes the sites lock, and may fault: call it without the pool lock or the residency lock. Not
// signal-safe.
#pragma once

#include <cstdint>
#include <string_view>

namespace ebbtide::preload {

using DefineSite = void (*)(std::uint32_t site, std::string_view text);

// The calling thread's site, counted from 1, or 0 if unknown. Needs no GIL, and calls no malloc.
// `define` is called once for each site, under the sites lock, before any thread gets its number.
std::uint32_t current_site(DefineSite define);

// For a forked child, while it has one thread: sites are numbered and defined afresh.
void forget_sites();

}  // namespace ebbtide::preload
