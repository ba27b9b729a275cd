// An accelerator as a device of the library.
#pragma once

#include "backend/accelerator/accelerator.hpp"

namespace ebbtide {

// Null, with the reason, if `accelerator` is, or if its memory cannot be paged.
std::unique_ptr<Driver> drive(std::unique_ptr<Accelerator> accelerator, std::string& why);

}  // namespace ebbtide
