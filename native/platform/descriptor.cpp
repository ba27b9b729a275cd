#include "platform/descriptor.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>

#include "platform/text.hpp"

namespace ebbtide {
namespace {

constexpr sys::Nanoseconds kPause = sys::kMillisecond / 10;

long duplicate_high(int number) {
  constexpr rlim_t kCeiling = 1024;  // a higher number would enlarge the kernel's table
  constexpr rlim_t kSpare = 32;
  rlimit limit{kCeiling, kCeiling};
  sys::call(SYS_prlimit64, 0, RLIMIT_NOFILE, nullptr, &limit);
  const rlim_t top = std::min(limit.rlim_cur, kCeiling);
  const long high = sys::call(SYS_fcntl, number, F_DUPFD_CLOEXEC, top - std::min(kSpare, top / 4));
  return high >= 0 ? high : sys::call(SYS_fcntl, number, F_DUPFD_CLOEXEC, 3);
}

}  // namespace

Descriptor::Use::Use(Descriptor& descriptor) : owner(descriptor) {
  ++owner.users_;
  while (owner.moving_) {
    --owner.users_;
    sys::sleep(kPause);
    ++owner.users_;
  }
  number = owner.number_;
}

long Descriptor::open(const char* path, int flags) {
  close();
  const long low = sys::call(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC | O_NOCTTY);
  if (low < 0) return low;
  const long high = duplicate_high(static_cast<int>(low));
  if (high >= 0) sys::call(SYS_close, low);
  number_ = static_cast<int>(high >= 0 ? high : low);
  return 0;
}

long Descriptor::reopen(Descriptor& other, int flags) {
  const Use use(other);
  Text path;
  path << "/proc/thread-self/fd/" << static_cast<std::uint64_t>(use.number);
  return open(path.c_str(), flags);
}

void Descriptor::close() {
  if (const int number = number_.exchange(-1); number >= 0) sys::call(SYS_close, number);
}

void Descriptor::take(Descriptor& other) {
  close();
  number_ = other.number_.exchange(-1);
  forget_users();
}

long Descriptor::step_aside() {
  while (moving_.exchange(true)) sys::sleep(kPause);
  while (users_ != 0) sys::sleep(kPause);
  const long moved = duplicate_high(number_);
  if (moved >= 0) number_ = static_cast<int>(moved);
  moving_ = false;
  return std::min(moved, 0L);
}

}  // namespace ebbtide
