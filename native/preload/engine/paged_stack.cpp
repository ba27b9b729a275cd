#include "preload/engine/paged_stack.hpp"

#include "platform/signals.hpp"
#include "preload/engine/engine.hpp"

namespace ebbtide::preload {
namespace {

// Its address tells our signals from the program's.
constinit char marker = 0;

}  // namespace

bool is_paged_stack(Address pointer) {
  constexpr std::size_t kDeepestCall = 32 * kKiB;
  const MappingTable& table = engine().masked_backend.table();
  if (!table.zone().contains(pointer)) return false;
  // A guard page, or any other kind of run, ends the stack.
  return table.read([&] {
    const Run own = table.at(pointer);
    const Address below = own.range.start - 1;
    return own.kind == Mapping::kReadWrite ||
           (own.kind == Mapping::kKernel && pointer - below < kDeepestCall &&
            table.zone().contains(below) && table.at(below).kind == Mapping::kReadWrite);
  });
}

void report_paged_stack(Address pointer) {
  if (!is_paged_stack(pointer)) return;
  siginfo_t info{};
  info.si_signo = SIGSEGV;
  info.si_code = SI_QUEUE;
  info.si_value.sival_ptr = &marker;
  sys::raise_signal(SIGSEGV, info);
}

bool is_report_of_paged_stack(const siginfo_t& info) {
  return info.si_code == SI_QUEUE && info.si_value.sival_ptr == &marker;
}

}  // namespace ebbtide::preload
