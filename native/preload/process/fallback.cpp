#include "preload/process/fallback.hpp"

#include <atomic>

#include "platform/process.hpp"
#include "preload/memory/anonymous_access.hpp"
#include "preload/memory/anonymous_choice.hpp"
#include "preload/memory/anonymous_pages.hpp"
#include "preload/memory/pins.hpp"
#include "preload/memory/thread_cache.hpp"
#include "preload/signals/deferral.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

constinit std::atomic<const char*> unreported_cause{nullptr};

// An allocator goes on carving new buffers out of the mappings that it has.
void hand_over_mappings_if_they_fit() {
  using namespace anonymous;
  const ZoneLock locked;
  std::size_t live = 0;
  table().for_each_in(zone(), [&](Run run) {
    if (!may_hold_data(run.kind)) return;
    table().for_each_touched(run.range, [&](Range part) { live += part.size; });
  });
  if (live > room_to_wire()) return;
  table().for_each_in(zone(), [](Run run) {
    if (is_paged(run.kind)) hand_over(run.range);
  });
}

}  // namespace

void note_fallback(const char* cause) {
  unreported_cause = cause;
  if (has_joined()) report_fallback();
}

void fall_back(const char* cause) {
  const sys::KeepErrno keep;
  note_fallback(cause);
  anonymous::stop_paging_new_mappings();
  const SignalsDeferred deferred;
  stop_caching();  // small blocks are paged only by way of the caches
  if (anonymous::has_zone()) hand_over_mappings_if_they_fit();
}

void report_fallback() {
  const char* const cause = unreported_cause.exchange(nullptr);
  if (cause == nullptr) return;
  Text line;
  line << kMessagePrefix << "process " << static_cast<std::uint64_t>(sys::process_id())
       << " pages large blocks only, not Python's objects or other small ones: " << cause;
  line.print_line();
}

}  // namespace ebbtide::preload
