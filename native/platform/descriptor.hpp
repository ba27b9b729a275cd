// A file descriptor that lives among a program's own, and can step out of their way.
#pragma once

#include <atomic>

#include "platform/system.hpp"

namespace ebbtide {

class Descriptor {
 public:
  constexpr Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  // Close-on-exec, and at a high number, so that the program's descriptors count up as ever.
  // Returns 0 or a negative errno.
  long open(const char* path, int flags);
  // The same file under a description, and so with locks, of its own.
  long reopen(Descriptor& other, int flags);
  void close();
  // Closes this one and takes the other's place. Nobody may be using either.
  void take(Descriptor& other);

  // A system call with this descriptor as its first argument.
  template <class... Arguments>
  long call(long number, Arguments... arguments) {
    const Use use(*this);
    return sys::call(number, use.number, arguments...);
  }

  int number() const { return number_.load(); }

  // Moves to another number once calls under way have ended. The old number stays open, for the
  // caller to overwrite. Neither this nor call() may be interrupted by a handler that calls either.
  long step_aside();
  // In the child of a fork, where the threads that were calling are gone.
  void forget_users() {
    users_ = 0;
    moving_ = false;
  }

 private:
  struct Use {
    explicit Use(Descriptor& descriptor);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { --owner.users_; }
    Descriptor& owner;
    int number;
  };

  std::atomic<int> number_{-1};
  std::atomic<int> users_{0};
  std::atomic<bool> moving_{false};
};

}  // namespace ebbtide
