// The engine's parts over memory that does not exist, for tests that drive one part at a time.
#pragma once

#include <doctest/doctest.h>

#include <string>

#include "backend/counting_backend.hpp"
#include "residency/parts.hpp"

namespace ebbtide {

struct PartsMemory {
  static constexpr std::size_t kPage = 64 * kKiB, kPages = 1024;
  CountingBackend memory{{kGiB, kPages * kPage}, kPage};
  Ledger ledger;
};

// It holds the residency lock, and every page is live. Pages are evicted to a host cache.
struct Parts : PartsMemory, ResidencyParts {
  explicit Parts(std::size_t budget_frames, std::size_t cache_pages = kPages)
      : ResidencyParts(memory, ledger) {
    JobSettings settings;
    settings.max_budget = static_cast<std::int64_t>(budget_frames * kPage);
    settings.page_size = kPage;
    REQUIRE(ledger.create(settings).ok());
    REQUIRE(open({.host_cache = {memory.space().end(), cache_pages * kPage}}).ok());
    pages.occupancy().occupy(memory.space());
    pages.lock().lock();
  }

  Page& write(PageIndex index) {
    REQUIRE(loader.make_accessible(pages[index], Access::kWrite).ok());
    return pages[index];
  }
  std::string verdict() {
    const char* problem = check();
    return problem == nullptr ? "sound" : problem;
  }
};

}  // namespace ebbtide
