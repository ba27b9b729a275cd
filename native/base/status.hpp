// Failures as values: the engine runs where nothing may throw.
#pragma once

#include <cstdint>

namespace ebbtide {

enum class Failure : std::uint8_t {
  kNone,
  kNoRoom,      // the pins asked for exceed their limit
  kMapping,     // the kernel or driver refused memory or a mapping
  kSpillLimit,  // every slot that the spill limit allows is in use
  kSpillWrite,
  kSpillRead,
  kChecksum,  // the disk returned other bytes than it was given
  kLedger,    // the job's shared accounts cannot be reached
  kDriver,    // an accelerator's driver refused; `error` is its own code
};

struct [[nodiscard]] Status {
  Failure failure = Failure::kNone;
  int error = 0;  // errno, where there is one

  constexpr bool ok() const { return failure == Failure::kNone; }
};

// From the result of sys::call.
constexpr Status status_of(long result, Failure failure) {
  return result < 0 ? Status{failure, static_cast<int>(-result)} : Status{};
}

#define EBBTIDE_TRY(expression)                                       \
  do {                                                                \
    if (const Status tried = (expression); !tried.ok()) return tried; \
  } while (false)

}  // namespace ebbtide
