// The allocators behind the C functions that the frameworks call, one for each device index.
#pragma once

#include "allocator.hpp"

namespace ebbtide::plugins {

// Called, with no lock held, when a framework first allocates on a device. It attaches or throws.
using Opener = void (*)(int index);
void set_opener(Opener opener);

// For the rest of the process: frameworks free their memory until the very end.
Allocator& attach(int index, std::shared_ptr<Device> device, std::string name);

}  // namespace ebbtide::plugins
