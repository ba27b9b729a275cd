// The handler of SIGSEGV and SIGBUS. It serves faults on paged memory and the growth timers, and
// passes everything else on to the program.
#pragma once

#include <csignal>

namespace ebbtide::preload {

// It takes the residency lock, so it must run with every signal blocked.
void on_fault(int signal, siginfo_t* info, void* context);

}  // namespace ebbtide::preload
