#include "platform/userfaults.hpp"

#include <fcntl.h>
#include <linux/ioctl.h>
#include <sys/syscall.h>

namespace ebbtide::sys {
namespace {

// The kernel's interface, which older headers have only in part.
struct Handshake {
  std::uint64_t version, features, requests;
};
struct Registration {
  std::uint64_t start, size, mode, requests;
};
struct Copy {
  std::uint64_t to, from, size, mode;
  std::int64_t copied;
};
struct Protection {
  std::uint64_t start, size, mode;
};
constexpr int kUserModeOnly = 1;
constexpr std::uint64_t kVersion = 0xAA;
constexpr std::uint64_t kFeatureWriteProtect = 1 << 0, kFeatureSigbus = 1 << 7;
constexpr std::uint64_t kWatchMissing = 1 << 0, kWatchWrites = 1 << 1;
constexpr std::uint64_t kCopyWithoutWaking = 1 << 0, kCopyProtected = 1 << 1;
constexpr std::uint64_t kProtect = 1 << 0, kAllowWithoutWaking = 1 << 1;

}  // namespace

long open_userfaults(Descriptor& file) {
  const long opened = file.adopt(call(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | kUserModeOnly));
  if (opened < 0) return opened;
  constexpr std::uint64_t kFeatures = kFeatureWriteProtect | kFeatureSigbus;
  Handshake handshake{kVersion, kFeatures, 0};
  const long result = file.call(SYS_ioctl, _IOWR(kVersion, 0x3F, Handshake), &handshake);
  if (result == 0 && (handshake.features & kFeatures) == kFeatures) return 0;
  file.close();
  return result < 0 ? result : -EOPNOTSUPP;
}

long watch_userfaults(Descriptor& file, Range range) {
  Registration registration{range.start, range.size, kWatchMissing | kWatchWrites, 0};
  return file.call(SYS_ioctl, _IOWR(kVersion, 0x00, Registration), &registration);
}

long fill_missing(Descriptor& file, Range range, const std::byte* from, bool is_writable) {
  Copy copy{range.start, address_of(from), range.size,
            kCopyWithoutWaking | (is_writable ? 0 : kCopyProtected), 0};
  const long result = file.call(SYS_ioctl, _IOWR(kVersion, 0x03, Copy), &copy);
  return copy.copied > 0 ? copy.copied : result;
}

long set_writable(Descriptor& file, Range range, bool is_writable) {
  const Protection protection{range.start, range.size,
                              is_writable ? kAllowWithoutWaking : kProtect};
  return file.call(SYS_ioctl, _IOWR(kVersion, 0x06, Protection), &protection);
}

}  // namespace ebbtide::sys
