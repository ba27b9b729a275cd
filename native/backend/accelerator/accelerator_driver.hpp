// Makes a Driver out of an Accelerator. Its one lock, for recycled events, is innermost.
#pragma once

#include "backend/accelerator/accelerator.hpp"

namespace ebbtide {

// Returns null if `accelerator` is null. It also does so, and sets `why`, if the accelerator's
// memory cannot be paged.
std::unique_ptr<Driver> make_driver(std::unique_ptr<Accelerator> accelerator, std::string& why);

}  // namespace ebbtide
