// A place where the engine keeps the contents of pages that have no frame.
#pragma once

#include "pages/page.hpp"

namespace ebbtide {

// All calls are signal-safe.
class Tier {
 public:
  // These two are called under the residency lock. reserve() fills in the backing's kind and place.
  [[nodiscard]] virtual bool reserve(Backing& backing) = 0;
  virtual void release(const Backing& backing) = 0;

  // These two are called without it, from any thread, for a parked frame.
  virtual Status save(Frame frame, bool is_fork_shared, Backing& backing) = 0;
  virtual Status load(Frame frame, const Backing& backing) = 0;

 protected:
  ~Tier() = default;
};

}  // namespace ebbtide
