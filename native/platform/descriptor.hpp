// One of the engine's file descriptors. It lives among the program's own, so it can move to another
// number when the program wants this one. Calls are signal-safe, and a `long` result is a negative
// errno on failure.
#pragma once

#include <sys/stat.h>

#include <atomic>

#include "platform/system.hpp"

namespace ebbtide {

struct FileIdentity {
  std::uint64_t device = 0, inode = 0;
};

class Descriptor {
 public:
  // While it lives, the descriptor keeps its number.
  struct Use {
    explicit Use(Descriptor& descriptor);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { --owner.users_; }
    Descriptor& owner;
    int number;
  };

  constexpr Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  // It is close-on-exec, and has a high number so that the program's descriptors are as usual.
  long open(const char* path, int flags);
  // The same for the result of another call that opens a file.
  long adopt(long opened);
  // An empty file in memory.
  long create(const char* name);
  // Opens the same file with a new open file description, which has locks of its own.
  long reopen(Descriptor& other, int flags);
  void close();
  // Closes this one and takes the other's place. Nobody may be using either.
  void take(Descriptor& other);

  long read_at(void* to, std::size_t size, std::int64_t offset);
  long write_at(const void* from, std::size_t size, std::int64_t offset);
  long stat(struct stat& found);
  static long stat(const char* path, struct stat& found);
  long identify(FileIdentity& identity);
  bool is(FileIdentity identity);
  // Whether a file may grow to this size. Trying beyond the limit would raise SIGXFSZ.
  static bool may_reach(std::int64_t size);
  long truncate(std::int64_t size);
  long allocate(std::int64_t offset, std::int64_t size);
  long punch_hole(std::int64_t offset, std::int64_t size);
  long flush();
  long advise(std::int64_t offset, std::size_t size, int advice);
  long set_flags(int flags);
  // Returns the start of a readable, writable, shared mapping.
  long map(std::size_t size, std::int64_t offset = 0);
  // Replaces what is in the range with a shared mapping.
  long map_over(Range range, int protection, std::int64_t offset);
  // These locks belong to the open file description. They end with the last descriptor, at death or
  // exec, and so only after the process's memory is gone. -EAGAIN means that another holds it.
  [[nodiscard]] long lock_byte(std::int64_t offset);
  void unlock_byte(std::int64_t offset);
  [[nodiscard]] long lock_file();
  void unlock_file();

  // Any system call with this descriptor as its first argument.
  template <class... Arguments>
  long call(long number, Arguments... arguments) {
    const Use use(*this);
    return sys::call(number, use.number, arguments...);
  }

  int number() const { return number_.load(); }

  // Moves to another number once calls under way have ended. The old number stays open, for the
  // caller to overwrite. Neither this nor call() may be interrupted by a handler that calls either.
  long move_to_new_number();
  // In the child of a fork, where the threads that were calling are gone.
  void forget_users() {
    users_ = 0;
    moving_ = false;
  }

 private:
  long set_lock(std::int64_t offset, short type);

  std::atomic<int> number_{-1};
  std::atomic<int> users_{0};
  std::atomic<bool> moving_{false};
};

}  // namespace ebbtide
