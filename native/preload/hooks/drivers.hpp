// Calls into drivers' libraries that register memory, or that let a device reach it unseen.
// See dma.hpp for why they matter.
#pragma once

#include <string_view>

namespace ebbtide::preload {

// Our hook, if a look-up by name has found one of those calls; otherwise `function`.
void* redirect_driver_call(std::string_view name, void* function);

}  // namespace ebbtide::preload
