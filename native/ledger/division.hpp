// How the budget is divided among the job's processes.
//
// What is left after unpageable memory is the *frame budget*. While all demands fit, each is met.
// When they do not, the largest are cut to one level, so a small process never pays for a large
// one. The frames shared by forks count as one more process.
#pragma once

#include "ledger/ledger.hpp"

namespace ebbtide {

inline constexpr std::int64_t kNoLevel = INT64_MAX;

// In bytes. It is negative if unpageable memory alone exceeds the budget.
std::int64_t frame_budget(const Ledger& ledger);
// The same with the room that is left to the page cache, which blocks and wires may take back.
std::int64_t promisable_bytes(const Ledger& ledger);
// The cap on each process's frames, in bytes, or kNoLevel. Its pins and its floor may exceed it.
std::int64_t fair_level(const Ledger& ledger, sys::Nanoseconds now);
// Whether the job is short of memory or disk, and this process may have some to give up.
bool holds_what_others_need(const Ledger& ledger, const Row& row, sys::Nanoseconds now);

bool wants_frames(const Row& row, sys::Nanoseconds now);
// False for a process that is suspended, or too small to have a budget monitor.
bool can_shrink(const Ledger& ledger, const Row& row, sys::Nanoseconds now);

}  // namespace ebbtide
