#include "preload/gauge.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <charconv>

#include "preload/process.hpp"

namespace ebbtide::preload {
namespace {

constexpr const char* kPath = "/proc/self/statm";

std::int64_t base_page() { return static_cast<std::int64_t>(sys::page_size()); }

void lower_by(Tally& tally, std::int64_t amount) {
  std::int64_t seen = tally;
  while (seen != 0 && !tally.compare_exchange_weak(seen, seen - std::min(seen, amount))) {
  }
}

}  // namespace

Status Gauge::open() {
  EBBTIDE_TRY(status_of(file_.open(kPath, O_RDONLY), Failure::kLedger));
  if (const std::optional<Reading> reading = read()) growth_of_shared_memory(reading->mapped_bytes);
  measure();
  return {};
}

void Gauge::reset_in_child() {
  file_.forget_users();
  inherited_bytes_ = 0;
  if (file_.open(kPath, O_RDONLY) < 0) return;  // the launcher's survey remains
  const std::optional<Reading> reading = read();
  if (!reading) return;
  growth_of_shared_memory(reading->mapped_bytes);
  const auto frames = static_cast<std::int64_t>(process_.residency.stats().frame_bytes);
  inherited_bytes_ = reading->anonymous_bytes - frames;
  raise_to(process_.residency.row().forked_bytes, inherited_bytes_);
}

bool Gauge::measure() {
  Row& row = process_.residency.row();
  const std::size_t before = process_.residency.stats().frame_bytes;
  const std::optional<Reading> reading = read();
  if (!reading) return false;
  const std::size_t after = process_.residency.stats().frame_bytes;
  std::int64_t growth = growth_of_shared_memory(reading->mapped_bytes);
  process_.ledger.totals().shared_memory_added += growth;
  const auto [fewer, more] = std::minmax(before, after);
  if (more - fewer <= 2 * process_.page_size()) {
    const std::int64_t other = std::max<std::int64_t>(
        reading->anonymous_bytes - static_cast<std::int64_t>(fewer) - inherited_bytes_, 0);
    growth += std::max<std::int64_t>(other - row.other_bytes.exchange(other), 0);
  }
  lower_by(row.expected_bytes, growth);
  if (rusage usage{}; row.forked_bytes != 0 && sys::call(SYS_getrusage, RUSAGE_SELF, &usage) == 0) {
    row.faulted_bytes = usage.ru_minflt * base_page();
  }
  return true;
}

std::optional<Gauge::Reading> Gauge::read() {
  std::array<char, 96> text{};
  if (file_.call(SYS_pread64, text.data(), text.size() - 1, 0) <= 0) return std::nullopt;
  std::int64_t size = 0, resident = 0, mapped = 0;
  const char* next = text.data();
  for (std::int64_t* field : {&size, &resident, &mapped}) {
    next = std::from_chars(next, text.end(), *field).ptr + 1;
  }
  if (size == 0) return std::nullopt;
  return Reading{(resident - mapped) * base_page(), mapped * base_page()};
}

// No cheap figure shows the shared memory that a process has filled. But that is no more than it
// has come to map since the last call, and no more than the machine has gained.
std::int64_t Gauge::growth_of_shared_memory(std::int64_t mapped_bytes) {
  struct sysinfo machine{};
  sys::call(SYS_sysinfo, &machine);
  const auto shared_bytes = static_cast<std::int64_t>(machine.sharedram * machine.mem_unit);
  const std::int64_t mapped = mapped_bytes - mapped_bytes_.exchange(mapped_bytes);
  const std::int64_t gained = shared_bytes - machine_shared_bytes_.exchange(shared_bytes);
  return std::max<std::int64_t>(std::min(mapped, gained), 0);
}

}  // namespace ebbtide::preload
