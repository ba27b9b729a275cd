// The backing of a page whose contents lie in several places of the caller's memory.
#pragma once

#include "backend/backend.hpp"

namespace ebbtide {

// Both are called without the residency lock, from any thread, for the parked frame of a busy page.
class ScatteredMemory {
 public:
  virtual Status load(Frame frame) = 0;
  virtual Status save(Frame frame) = 0;

 protected:
  ~ScatteredMemory() = default;
};

}  // namespace ebbtide
