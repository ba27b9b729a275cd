// Calls into drivers' libraries that register memory, or open a way to it that we could not follow.
// See registration.hpp for why they matter.
#pragma once

#include <string_view>

namespace ebbtide::preload {

// Our hook, if a look-up by name has found one of those calls; otherwise `function`.
void* redirect_driver_call(std::string_view name, void* function);

}  // namespace ebbtide::preload
