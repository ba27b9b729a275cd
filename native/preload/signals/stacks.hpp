// An alternate signal stack for every thread. Without one, the kernel writes a fault's frame just
// below the red zone of the program's stack, where some hand-written kernels keep their data.
//
// All of this is signal-safe and takes no lock. It uses no thread-local variable either, since
// threads made by clone() may share theirs.
#pragma once

#include <atomic>
#include <csignal>

#include "base/units.hpp"
#include "platform/signals.hpp"
#include "preload/signals/program_stack.hpp"

namespace ebbtide::preload {

// A stack belongs to a thread until the kernel no longer knows that thread. So it outlasts every
// destructor, and comes back however the thread ends.
class SignalStack {
 public:
  // For a thread that is about to start. Null if the kernel refuses the memory.
  static SignalStack* reserve();
  // The one that the kernel describes in this way, or null if that is not one of ours.
  static SignalStack* find(const stack_t& installed);
  // The calling thread's, which gets one if it has none. Null if it has set its own by a raw call.
  // A signal handler must also put the result in its context, or its return would undo this.
  static SignalStack* ensure();
  // For the child of a fork, where the other threads are gone.
  static void release_others();

  // Each of these ends a reservation.
  void install();
  void release();

  // Frees the pages that frames have touched. The stack stays usable.
  void trim() const;
  // False in a child that has inherited the stack without the fork handlers.
  bool belongs_to_caller() const;
  Range range() const { return range_; }
  stack_t for_kernel() const { return {bytes_at(range_.start), 0, range_.size}; }

  ProgramSignalStack program_stack;
  // While this is set, a fault that cannot be served means that the program's stack has no room for
  // the frame.
  std::atomic<bool> is_moving_frame;
  // What the thread was asked to run, from its creation to its start.
  void* body;
  void* argument;
  KernelMask seemingly_blocked;

 private:
  static constexpr int kFree = 0, kReserved = -1;
  static SignalStack* take_free();
  static bool reclaim();

  std::atomic<int> thread_;  // its id, or one of the two values above
  Range range_;
};

}  // namespace ebbtide::preload
