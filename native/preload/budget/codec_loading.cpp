#include "preload/budget/codec_loading.hpp"

#include "platform/thread.hpp"
#include "preload/budget/growth_timer.hpp"
#include "preload/engine/engine.hpp"

namespace ebbtide::preload {
namespace {

enum class Loading : std::uint8_t { kNotStarted, kSuspended, kUnderWay, kOver };
std::atomic<Loading> loading{Loading::kNotStarted};

bool change(Loading from, Loading to) { return loading.compare_exchange_strong(from, to); }

}  // namespace

void start_loading_codecs() {
  if (engine().settings().compression == Compression::kNever ||
      !change(Loading::kNotStarted, Loading::kUnderWay)) {
    return;
  }
  const auto body = [](void*) -> void* {
    stop_growth_timer();
    engine().residency.load_codecs();
    loading = Loading::kOver;
    return nullptr;
  };
  if (const std::optional<pthread_t> thread = start_thread(body, nullptr)) {
    pthread_detach(*thread);
  } else {
    loading = Loading::kOver;
  }
}

// The wait is bounded, since the forking thread may itself hold the loader's lock. Then the load
// has changed nothing yet, and the child goes without codecs.
void suspend_codec_loading() {
  if (change(Loading::kNotStarted, Loading::kSuspended)) return;
  const sys::Nanoseconds deadline = sys::now() + patience(engine().ledger.totals());
  while (loading == Loading::kUnderWay && sys::now() < deadline) sys::sleep(sys::kMillisecond);
}

void resume_codec_loading() { change(Loading::kSuspended, Loading::kNotStarted); }

void forget_codec_loading() { change(Loading::kUnderWay, Loading::kOver); }

}  // namespace ebbtide::preload
