// A fault with SIGSEGV blocked kills the process, so that signal is taken out of every mask.
#pragma once

#include <csignal>
#include <cstdint>

namespace ebbtide::guest {

// A mask as the kernel takes it.
using KernelMask = std::uint64_t;
constexpr KernelMask mask_of(int signal) { return KernelMask{1} << (signal - 1); }

// A copy of a mask that the program passes in, which may be null, without SIGSEGV.
class OpenMask {
 public:
  explicit OpenMask(const sigset_t* mask);
  const sigset_t* get() const { return given_ ? &copy_ : nullptr; }

 private:
  sigset_t copy_{};
  bool given_;
};

void open_inherited_mask();

// While the program's SIGSEGV handler runs, the kernel would block the signal, and so end a handler
// that crashes in turn. An unused signal is blocked in its place, which a jump out of the handler
// undoes just as it would have undone the real one.
class CrashInHand {
 public:
  CrashInHand(const sigset_t& interrupted, const struct sigaction& action);
  CrashInHand(const CrashInHand&) = delete;
  CrashInHand& operator=(const CrashInHand&) = delete;
  ~CrashInHand();

  static bool was_interrupted(const sigset_t& interrupted);

 private:
  bool outer_;
};

}  // namespace ebbtide::guest
