// The allocators behind the C functions that the frameworks call, one for each device index. The
// table is atomic, and has no lock.
#pragma once

#include "bindings/plugins/allocator.hpp"

namespace ebbtide::plugins {

// This is called, with no lock held, when a framework first allocates on a device. It must call
// attach() or throw.
using Opener = void (*)(int index);
void set_opener(Opener opener);

// The allocator is never destroyed, because frameworks free their memory until the process ends.
Allocator& attach(int index, std::shared_ptr<Device> device, std::string name);

}  // namespace ebbtide::plugins
