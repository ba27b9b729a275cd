#include "preload/support/library_paths.hpp"

#include <link.h>

#include <array>
#include <atomic>

#include "platform/system.hpp"

namespace ebbtide::preload {

// What _dl_find_object() fills, which older headers lack.
struct FoundObject {
  unsigned long long flags;
  void* start;
  void* end;
  link_map* library;
  std::array<unsigned long long, 16> rest;
};
extern "C" __attribute__((weak, visibility("default"))) int find_object(
    const void*, FoundObject*) __asm__("_dl_find_object");

namespace {

constinit std::atomic<int> searches{0};

// For a glibc before 2.35. A library's code lies between its base and its dynamic section. The base
// can lie far below its first segment, among other libraries, so the nearest section decides.
const char* search_loaders_list(Address code) {
  ++searches;
  const link_map* nearest = nullptr;
  for (const link_map* library = _r_debug.r_map; library != nullptr; library = library->l_next) {
    if (code < library->l_addr || code >= address_of(library->l_ld)) continue;
    if (nearest == nullptr || library->l_ld < nearest->l_ld) nearest = library;
  }
  const char* const path = nearest != nullptr ? nearest->l_name : nullptr;
  int count = searches;
  while (count > 0 && !searches.compare_exchange_weak(count, count - 1)) continue;
  return path;
}

}  // namespace

const char* path_of(const void* code) {
  if (find_object == nullptr) return search_loaders_list(address_of(code));
  FoundObject found{};
  return find_object(code, &found) == 0 ? found.library->l_name : nullptr;
}

// The loader has taken the record off its list, so only a search that is under way can hold it. One
// that takes this long was left behind by a fork or by a jump out of a signal handler.
void wait_for_library_searches() {
  if (searches == 0) return;
  const sys::Nanoseconds deadline = sys::now() + sys::kSecond;
  while (searches != 0) {
    if (sys::now() > deadline) searches = 0;
    sys::sleep(sys::kMillisecond / 20);
  }
}

}  // namespace ebbtide::preload
