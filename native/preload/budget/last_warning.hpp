// Where the kernel answers a lack of memory by killing the launcher along with the job, nobody is
// left to explain. So the explanation comes first.
#pragma once

#include "ledger/ledger.hpp"

namespace ebbtide::preload {

// For a process that is about to go on with the job `excess_bytes` further over its budget than is
// tolerated. Once in a job, it waits for the launcher to have said so. Signal-safe.
void wait_for_last_warning(const Ledger& ledger, std::int64_t excess_bytes);

}  // namespace ebbtide::preload
