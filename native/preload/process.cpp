#include "preload/process.hpp"

#include <gnu/libc-version.h>
#include <link.h>
#include <sys/auxv.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "preload/exec.hpp"
#include "preload/fork.hpp"
#include "preload/growth_timer.hpp"
#include "preload/hook.hpp"
#include "preload/report.hpp"
#include "preload/signals.hpp"
#include "preload/threads.hpp"

namespace ebbtide::preload {

std::atomic<Address> arena_start{0};
std::atomic<std::size_t> arena_size{0};
std::atomic<std::size_t> smallest_managed{SIZE_MAX};

namespace {

alignas(Process) std::byte storage[sizeof(Process)];
std::array<char, 128> reference;
std::array<Range, 2> libc_code;
std::atomic<bool> arrived;

// The reference is "INODE:SMALLEST_MANAGED:PATH".
struct Reference {
  std::uint64_t inode;
  std::size_t smallest_managed;
  const char* path;
};

std::optional<Reference> parse_reference() {
  char* end = nullptr;
  const std::uint64_t inode = std::strtoull(reference.data(), &end, 10);
  if (*end != ':') return std::nullopt;
  const std::size_t smallest = std::strtoull(end + 1, &end, 10);
  if (*end != ':') return std::nullopt;
  return Reference{inode, smallest, end + 1};
}

void find_libc_code() {
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void*) {
        for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          if (segment.p_type != PT_LOAD || (segment.p_flags & PF_X) == 0) continue;
          const Range code{library->dlpi_addr + segment.p_vaddr, segment.p_memsz};
          if (code.contains(reinterpret_cast<Address>(&gnu_get_libc_version))) libc_code[0] = code;
          if (library->dlpi_addr == getauxval(AT_BASE) && library->dlpi_addr != 0) {
            libc_code[1] = code;
          }
        }
        return 0;
      },
      nullptr);
}

Status open_backend(Process& self) {
  const JobSettings& settings = self.settings();
  const auto page = static_cast<std::size_t>(settings.page_size);
  const auto budget = static_cast<std::size_t>(settings.max_budget);
  // Holes cost nothing, and zeros can be far larger than budget and disk together.
  constexpr std::size_t kMaxPages = std::size_t{1} << 22;
  std::size_t space = std::max(4 * (budget + settings.slots * page), 512 * kGiB);
  space = std::bit_floor(std::min({space, kMaxPages * page, 8 * kTiB}));
  while (true) {
    const Status status = self.backend.open({.page_size = page,
                                             .space_bytes = space,
                                             .max_frames = (2 * budget + kGiB) / page,
                                             .numa_node = settings.numa_node,
                                             .may_go_unreserved = true});
    space /= 2;  // the kernel may have fewer address bits
    if (status.ok() || space < std::max(2 * budget, 16 * kGiB)) return status;
  }
}

Status open(Process& self, const Reference& job) {
  EBBTIDE_TRY(self.ledger.open(job.path, job.inode));
  EBBTIDE_TRY(open_backend(self));
  EBBTIDE_TRY(self.fork_mark.set());
  EBBTIDE_TRY(self.residency.open({.serves_faults = true,
                                   .floor = kFloorFrames,
                                   .ceiling = self.settings().max_loose_frames,
                                   .host_cache = {},
                                   .times_faults = true,
                                   .subpage_size = self.settings().subpage_size,
                                   .max_subpages = self.settings().max_subpages}));
  if (self.settings().tracing) self.start_prediction();
  if (!self.residency.promises().open(self.backend.space(), self.page_size())) {
    return {Failure::kMapping, ENOMEM};
  }
  self.opened_heap.emplace(self);
  EBBTIDE_TRY(self.budget_monitor.open());
  ++self.ledger.totals().processes;
  arena_start = self.backend.space().start;
  arena_size = self.backend.space().size;
  return {};
}

void prepare_for_job() {
  const char* value = std::getenv(kJobVariable);
  if (value == nullptr) return;
  std::string_view(value).copy(reference.data(), reference.size() - 1);
  const std::optional<Reference> job = parse_reference();
  if (!job) {
    reference[0] = '\0';
    return;
  }
  Ledger::greet(job->path, job->inode);
  find_libc_code();
  remember_preload();
  install_signal_handlers();
  register_thread();
  install_fork_handlers();
  smallest_managed = job->smallest_managed;
}

__attribute__((constructor)) void arrive() {
  sys::gate = reinterpret_cast<sys::Gate>(look_up(RTLD_NEXT, "syscall"));
  resolve_hooks();
  prepare_for_job();
  arrived = true;
}

}  // namespace

// A process that cannot have its journal goes without plans.
void Process::start_prediction() {
  static_cast<void>(
      residency.start_prediction(settings().journals_path.data(), settings().tracing));
}

Process& process() { return *std::launder(reinterpret_cast<Process*>(storage)); }

Process* join() {
  if (has_joined()) return &process();
  const SignalsBlocked blocked;
  const Locked locked(joining_lock());
  const std::optional<Reference> job = parse_reference();
  if (!has_joined() && smallest_managed != SIZE_MAX && job) {
    Process* self = new (storage) Process;
    if (const Status status = open(*self, *job); !status.ok()) {
      smallest_managed = SIZE_MAX;
      self->~Process();
      report_unmanaged_process(status);
    }
    start_growth_timer();
  }
  return has_joined() ? &process() : nullptr;
}

bool has_arrived() { return arrived; }

const char* job_reference() { return reference[0] != '\0' ? reference.data() : nullptr; }

bool is_libc(const void* code) {
  return libc_code[0].contains(address_of(code)) || libc_code[1].contains(address_of(code));
}

EngineCall::EngineCall() { require_registered(); }

}  // namespace ebbtide::preload
