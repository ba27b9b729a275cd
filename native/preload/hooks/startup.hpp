// The steps of the library's constructor that belong to one family of hooks.
#pragma once

namespace ebbtide::preload {

void remember_preload_path();    // exec.cpp
void install_signal_handlers();  // signals.cpp
void install_fork_handlers();
void prepare_malloc();  // fork.cpp

}  // namespace ebbtide::preload
