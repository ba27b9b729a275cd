// What a process knows from its start, before it joins a job and even if it never does.
// The queries are signal-safe once the library's constructor has run.
#pragma once

#include "ledger/protocol.hpp"

namespace ebbtide::preload {

// These two are for the library's constructor. The first returns has_job().
bool read_job_variable();
void finish_startup();
// Whether our constructor has finished. The constructors of other libraries run before it.
bool has_started_up();

// Whether the environment named a job when the process started. False before our constructor.
bool has_job();
// The same, but it also answers before our constructor has run.
bool expects_job();
// These need has_job(). The second is the value of kJobVariable, to pass on to other programs.
const JobReference& job_reference();
const char* job_variable();

// Call this at startup, and in the child of each fork().
void record_process_id();
// Whether this process runs in its parent's memory, or was made without the fork handlers.
bool is_vfork_child();

}  // namespace ebbtide::preload
