#include "preload/support/job.hpp"

#include <array>
#include <atomic>
#include <cstdlib>

#include "platform/system.hpp"

namespace ebbtide::preload {
namespace {

std::array<char, 128> variable;  // a copy, since the program may change its environment
JobReference reference;          // its path is null without a job
std::atomic<bool> started_up;
std::atomic<long> recorded_process_id;

}  // namespace

bool read_job_variable() {
  const char* value = std::getenv(kJobVariable);
  if (value == nullptr) return false;
  std::string_view(value).copy(variable.data(), variable.size() - 1);
  reference = parse_job_reference(variable.data()).value_or(JobReference{});
  return has_job();
}

void finish_startup() { started_up = true; }
bool has_started_up() { return started_up; }

bool has_job() { return reference.path != nullptr; }
bool expects_job() { return started_up ? has_job() : std::getenv(kJobVariable) != nullptr; }

const JobReference& job_reference() { return reference; }
const char* job_variable() { return variable.data(); }

void record_process_id() {
  if (has_job()) recorded_process_id = sys::process_id();
}

bool is_vfork_child() { return sys::process_id() != recorded_process_id; }

}  // namespace ebbtide::preload
