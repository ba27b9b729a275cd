// What the launcher, which is Python, and the job's processes must agree on beside the ledger's
// layout. Python reads all of it through the `_core` module.
#pragma once

#include <cstdlib>
#include <optional>
#include <string_view>

#include "base/units.hpp"
#include "platform/text.hpp"

namespace ebbtide {

// A process that cannot go on safely prints a line with this prefix, and the job ends so.
inline constexpr std::string_view kStoppedPrefix = "ebbtide: stopped: ";
inline constexpr int kStoppedStatus = 74;  // EX_IOERR

// Blocks from this size up are paged.
inline constexpr std::size_t kSmallestManaged = 64 * kKiB;
// Blocks from this size up are paged too, once they are seen to pile up.
inline constexpr std::size_t kSmallestMedium = 2 * kKiB;
// The page size, unless the budget is too large for that many mappings.
inline constexpr std::size_t kHugePage = 2 * kMiB;

// This environment variable tells a process how to join its job, as "INODE:SMALLEST_MANAGED:PATH".
inline constexpr const char* kJobVariable = "EBBTIDE_JOB";

struct JobReference {
  std::uint64_t inode;  // of the ledger, in case the path has come to mean another file
  std::size_t smallest_managed;
  const char* path;
};

// The result's path points into `text`.
inline std::optional<JobReference> parse_job_reference(const char* text) {
  char* end = nullptr;
  const std::uint64_t inode = std::strtoull(text, &end, 10);
  if (*end != ':') return std::nullopt;
  const std::size_t smallest_managed = std::strtoull(end + 1, &end, 10);
  if (*end != ':') return std::nullopt;
  return JobReference{inode, smallest_managed, end + 1};
}

inline Text format_job_reference(const JobReference& job) {
  Text text;
  text << job.inode << ":" << std::uint64_t{job.smallest_managed} << ":" << job.path;
  return text;
}

}  // namespace ebbtide
