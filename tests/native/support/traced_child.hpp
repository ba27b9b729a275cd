// A child process that a test advances step by step, and kills wherever it likes.
#pragma once

#include <doctest/doctest.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <system_error>

namespace ebbtide {

class TracedChild {
 public:
  // The child runs `prepare` at full speed, and `work` only as far as the test advances it.
  template <class Prepare, class Work>
  TracedChild(Prepare prepare, Work work) {
    std::fflush(stdout);  // or the child may print it again
    pid_ = fork();
    if (pid_ == 0) {
      prepare();
      if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) _exit(kRefused);
      ::kill(getpid(), SIGSTOP);
      _exit(work() ? 0 : 1);
    }
    if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
    await_stop();
  }
  TracedChild(const TracedChild&) = delete;
  TracedChild& operator=(const TracedChild&) = delete;
  ~TracedChild() { kill(); }

  static bool is_allowed() {
    return !TracedChild([] {}, [] { return true; }).has_ended();
  }

  // Both return false once the child has ended.
  bool run_one_instruction() { return resume(PTRACE_SINGLESTEP); }
  bool run_one_system_call() { return resume(PTRACE_SYSCALL) && resume(PTRACE_SYSCALL); }

  bool has_ended() const { return !WIFSTOPPED(status_); }
  bool has_succeeded() const { return WIFEXITED(status_) && WEXITSTATUS(status_) == 0; }
  void kill() {
    if (has_ended()) return;
    ::kill(pid_, SIGKILL);
    await_stop();
  }

 private:
  static constexpr int kRefused = 77;

  bool resume(decltype(PTRACE_SYSCALL) request) {
    ptrace(request, pid_, nullptr, nullptr);
    await_stop();
    return !has_ended();
  }
  void await_stop() { waitpid(pid_, &status_, 0); }

  pid_t pid_;
  int status_ = 0;
};

}  // namespace ebbtide
