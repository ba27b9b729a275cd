// How the budget is divided among the job's processes.
//
// What is left after unpageable memory is the *pool*. While all demands fit, each is met. When
// they do not, the largest are cut to one level, so a small process never pays for a large one.
// The frames shared by forks count as one more process.
#pragma once

#include "ledger/ledger.hpp"

namespace ebbtide {

inline constexpr std::int64_t kNoLevel = INT64_MAX;

// Bytes that frames may take in all; negative if unpageable memory alone is too much.
std::int64_t frame_budget(const Ledger& ledger);
// The most that one process may hold beyond its fixed bytes' claim, or kNoLevel.
std::int64_t fair_level(const Ledger& ledger, sys::Nanoseconds now);
// Whether the job is short of memory, and this process may have frames to give up.
bool holds_what_others_need(const Ledger& ledger, const Row& row, sys::Nanoseconds now);

bool is_hungry(const Row& row, sys::Nanoseconds now);
// False for a process that is suspended, or too small to have a budget monitor.
bool can_shrink(const Ledger& ledger, const Row& row, sys::Nanoseconds now);

}  // namespace ebbtide
