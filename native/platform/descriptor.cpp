#include "platform/descriptor.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>

#include "platform/memory.hpp"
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
  return adopt(sys::call(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC | O_NOCTTY));
}

long Descriptor::adopt(long opened) {
  if (opened < 0) return opened;
  close();
  const long high = duplicate_high(static_cast<int>(opened));
  if (high >= 0) sys::call(SYS_close, opened);
  number_ = static_cast<int>(high >= 0 ? high : opened);
  return 0;
}

long Descriptor::create(const char* name) {
  Descriptor low;
  const long created = sys::call(SYS_memfd_create, name, MFD_CLOEXEC);
  if (created < 0) return created;
  low.number_ = static_cast<int>(created);
  return reopen(low, O_RDWR);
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

long Descriptor::read_at(void* to, std::size_t size, std::int64_t offset) {
  return call(SYS_pread64, to, size, offset);
}

long Descriptor::write_at(const void* from, std::size_t size, std::int64_t offset) {
  return call(SYS_pwrite64, from, size, offset);
}

long Descriptor::stat(struct stat& found) { return call(SYS_fstat, &found); }

long Descriptor::stat(const char* path, struct stat& found) {
  return sys::call(SYS_newfstatat, AT_FDCWD, path, &found, 0);
}

long Descriptor::identify(FileIdentity& identity) {
  struct stat found{};
  const long result = stat(found);
  identity = {found.st_dev, found.st_ino};
  return result;
}

bool Descriptor::is(FileIdentity identity) {
  FileIdentity found;
  return identify(found) == 0 && found.device == identity.device && found.inode == identity.inode;
}

bool Descriptor::may_reach(std::int64_t size) {
  rlimit limit{};
  sys::call(SYS_prlimit64, 0, RLIMIT_FSIZE, nullptr, &limit);
  return limit.rlim_cur >= static_cast<rlim_t>(size);
}

long Descriptor::truncate(std::int64_t size) { return call(SYS_ftruncate, size); }

long Descriptor::allocate(std::int64_t offset, std::int64_t size) {
  return call(SYS_fallocate, 0, offset, size);
}

long Descriptor::punch_hole(std::int64_t offset, std::int64_t size) {
  return call(SYS_fallocate, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

long Descriptor::flush() { return call(SYS_fdatasync); }

long Descriptor::advise(std::int64_t offset, std::size_t size, int advice) {
  return call(SYS_fadvise64, offset, size, advice);
}

long Descriptor::set_flags(int flags) { return call(SYS_fcntl, F_SETFL, flags); }

long Descriptor::map(std::size_t size, std::int64_t offset) {
  const Use use(*this);
  return sys::map({0, size}, sys::kReadWrite, MAP_SHARED, use.number, offset);
}

long Descriptor::map_over(Range range, int protection, std::int64_t offset) {
  const Use use(*this);
  return sys::map(range, protection, MAP_SHARED | MAP_FIXED, use.number, offset);
}

long Descriptor::lock_byte(std::int64_t offset) { return set_lock(offset, F_WRLCK); }

void Descriptor::unlock_byte(std::int64_t offset) { set_lock(offset, F_UNLCK); }

long Descriptor::lock_file() { return call(SYS_flock, LOCK_EX | LOCK_NB); }

void Descriptor::unlock_file() { call(SYS_flock, LOCK_UN); }

long Descriptor::set_lock(std::int64_t offset, short type) {
  const flock lock{.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1, .l_pid = 0};
  return call(SYS_fcntl, F_OFD_SETLK, &lock);
}

long Descriptor::move_to_new_number() {
  while (moving_.exchange(true)) sys::sleep(kPause);
  while (users_ != 0) sys::sleep(kPause);
  const long moved = duplicate_high(number_);
  if (moved >= 0) number_ = static_cast<int>(moved);
  moving_ = false;
  return std::min(moved, 0L);
}

}  // namespace ebbtide
