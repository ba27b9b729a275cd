// The calls that start programs. Their arguments must reach the kernel, and the programs must join
// the job even if they are given an environment of their own.

#include <alloca.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "ledger/protocol.hpp"
#include "platform/memory.hpp"
#include "preload/engine/arena.hpp"
#include "preload/hooks/exports.hpp"
#include "preload/hooks/startup.hpp"
#include "preload/memory/pins.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

using List = char* const*;

constexpr std::string_view kPreload = "LD_PRELOAD";
const char* own_path = nullptr;

// Pins would never be released after a vfork, so managed strings are copied instead. The copy
// belongs to the thread: a vfork child that execs leaves it for its parent's next call to free.
// A hook's call is trapped in turn, so each of the two has a copy of its own.
thread_local constinit Range copy_of_hook{}, copy_of_trap{};

std::span<char* const> entries(List list) {
  std::size_t count = 0;
  while (list != nullptr && list[count] != nullptr) ++count;
  return {list, count};
}

// The last entry that sets `name`, which is the one that the loader uses.
const char* value_of(List environment, std::string_view name) {
  const char* value = nullptr;
  for (const std::string_view entry : entries(environment)) {
    if (entry.starts_with(name) && entry.substr(name.size()).starts_with('=')) {
      value = entry.data() + name.size() + 1;
    }
  }
  return value;
}

std::string_view file_name(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  return path;
}

// A copy from another directory counts too: it is that of a launcher inside the job.
bool names_this_library(std::string_view preload) {
  while (!preload.empty()) {
    const std::size_t length = std::min(preload.find_first_of(" :"), preload.size());
    std::string_view entry = preload;
    entry.remove_suffix(preload.size() - length);
    if (file_name(entry) == file_name(own_path)) return true;
    preload.remove_prefix(std::min(length + 1, preload.size()));
  }
  return false;
}

bool has_managed(List list) {
  return is_managed(list) || std::ranges::any_of(entries(list), is_managed);
}

// A program's path, arguments and environment, as the kernel should get them.
class ExecArguments {
 public:
  ExecArguments(const char* given_path, List given_arguments, List given_environment,
                Range& copy = copy_of_hook)
      : path(given_path), arguments(given_arguments), environment(given_environment), copy_(copy) {
    if (!has_job()) return;
    preload_ = value_of(environment, kPreload);
    lacks_preload_ = preload_ == nullptr || !names_this_library(preload_);
    lacks_job_ = value_of(environment, kJobVariable) == nullptr;
    if (!lacks_preload_ && !lacks_job_ && !is_managed(path) && !has_managed(arguments) &&
        !has_managed(environment)) {
      return;
    }
    release();
    lay_out();  // with nowhere to write, this only measures
    void* memory = sys::map_private(used_);
    failed = memory == nullptr;
    if (failed) return;
    copy_ = {address_of(memory), std::exchange(used_, 0)};
    lay_out();
  }
  ExecArguments(const ExecArguments&) = delete;
  ExecArguments& operator=(const ExecArguments&) = delete;
  ~ExecArguments() { release(); }

  const char* path;
  List arguments;
  List environment;
  bool failed = false;

 private:
  void release() {
    if (!copy_.empty()) sys::unmap(bytes_at(copy_.start), copy_.size);
    copy_ = {};
  }
  bool writing() const { return !copy_.empty(); }

  char* concatenate(std::initializer_list<std::string_view> parts) {
    char* start = reinterpret_cast<char*>(copy_.start + used_);
    for (const std::string_view part : parts) {
      if (writing()) std::memcpy(bytes_at(copy_.start + used_), part.data(), part.size());
      used_ += part.size();
    }
    ++used_;
    return start;
  }

  List copy(List list, bool is_environment) {
    used_ = round_up(used_, sizeof(char*));
    const Address table = copy_.start + used_;
    used_ += (entries(list).size() + 3) * sizeof(char*);
    std::size_t count = 0;
    const auto append = [&](char* entry) {
      if (writing()) std::memcpy(bytes_at(table + count++ * sizeof entry), &entry, sizeof entry);
    };
    const bool adds_preload = is_environment && lacks_preload_;
    for (char* entry : entries(list)) {
      if (adds_preload && std::string_view(entry).starts_with("LD_PRELOAD=")) continue;
      append(is_managed(entry) ? concatenate({entry}) : entry);
    }
    if (adds_preload) {
      const std::string_view others = preload_ != nullptr ? preload_ : "";
      append(concatenate({kPreload, "=", own_path, others.empty() ? "" : ":", others}));
    }
    if (is_environment && lacks_job_) append(concatenate({kJobVariable, "=", job_variable()}));
    return reinterpret_cast<List>(table);
  }

  void lay_out() {
    const char* new_path = is_managed(path) ? concatenate({path}) : path;
    const List new_arguments = copy(arguments, false);
    const List new_environment = copy(environment, true);
    if (!writing()) return;
    path = new_path;
    arguments = new_arguments;
    environment = new_environment;
  }

  Range& copy_;
  const char* preload_ = nullptr;
  bool lacks_preload_ = false;
  bool lacks_job_ = false;
  std::size_t used_ = 0;
};

// For libc's own spawning, which reads the environment with every signal blocked.
void wire_environment() {
  if (pages_all_memory()) return;  // faults are then never blocked
  constexpr const char* kPurpose = "the environment";
  wire_or_stop(environ, entries(environ).size_bytes() + sizeof(char*), kPurpose);
  for (const char* entry : entries(environ)) {
    if (is_managed(entry)) wire_or_stop(entry, std::strlen(entry) + 1, kPurpose);
  }
}

template <class Run>
auto with_shell(const char* command, Run run) {
  if (pages_all_memory()) return run();
  wire_environment();
  const Pins pins(command, is_managed(command) ? std::strlen(command) + 1 : 0);
  return run();
}

// Gathers the arguments of execl() and its like. `run` also gets what follows their null.
template <class Run>
int with_list(const char* first, va_list rest, Run run) {
  va_list counting;
  va_copy(counting, rest);
  std::size_t count = 1;
  for (const char* entry = first; entry != nullptr; entry = va_arg(counting, char*)) ++count;
  const List following = va_arg(counting, List);
  va_end(counting);
  auto** list = static_cast<char**>(alloca(count * sizeof(char*)));
  list[0] = const_cast<char*>(first);
  for (std::size_t index = 1; index < count; ++index) list[index] = va_arg(rest, char*);
  return run(list, following);
}

}  // namespace

void remember_preload_path() { own_path = library_path(); }

long exec_from_trap(long number, Words words, Interruption& interruption, KernelMask mask) {
  long* const given = &words[number == SYS_execveat ? 1 : 0];
  const ExecArguments exec(reinterpret_cast<const char*>(given[0]),
                           reinterpret_cast<List>(given[1]), reinterpret_cast<List>(given[2]),
                           copy_of_trap);
  if (exec.failed) return -ENOMEM;
  given[0] = sys::word(exec.path);
  given[1] = sys::word(exec.arguments);
  given[2] = sys::word(exec.environment);
  return interruption.call(number, words, mask);
}

#define HOOK_EXEC(name)                                                                          \
  HOOK(int, name, (const char* path, List arguments, List environment)) {                        \
    const ExecArguments exec(path, arguments, environment);                                      \
    return exec.failed ? fail(ENOMEM) : NEXT(name)(exec.path, exec.arguments, exec.environment); \
  }
HOOK_EXEC(execve)
HOOK_EXEC(execvpe)

HOOK(int, execv, (const char* path, List arguments)) {
  return hook_execve(path, arguments, environ);
}
HOOK(int, execvp, (const char* file, List arguments)) {
  return hook_execvpe(file, arguments, environ);
}

HOOK(int, fexecve, (int file, List arguments, List environment)) {
  const ExecArguments exec("", arguments, environment);
  return exec.failed ? fail(ENOMEM) : NEXT(fexecve)(file, exec.arguments, exec.environment);
}

HOOK(int, execveat,
     (int directory, const char* path, List arguments, List environment, int flags)) {
  const ExecArguments exec(path, arguments, environment);
  if (exec.failed) return fail(ENOMEM);
  const Words words{directory, sys::word(exec.path), sys::word(exec.arguments),
                    sys::word(exec.environment), flags};
  return static_cast<int>(next_syscall(SYS_execveat, words));
}

#define HOOK_EXEC_LIST(name, call)                                                                \
  HOOK(int, name, (const char* path, const char* first, ...)) {                                   \
    va_list rest;                                                                                 \
    va_start(rest, first);                                                                        \
    const int result =                                                                            \
        with_list(first, rest, [&](List list, [[maybe_unused]] List following) { return call; }); \
    va_end(rest);                                                                                 \
    return result;                                                                                \
  }
HOOK_EXEC_LIST(execl, hook_execv(path, list))
HOOK_EXEC_LIST(execlp, hook_execvp(path, list))
HOOK_EXEC_LIST(execle, hook_execve(path, list, following))

#define HOOK_SPAWN(name)                                                                        \
  HOOK(int, name,                                                                               \
       (pid_t * child, const char* path, const posix_spawn_file_actions_t* actions,             \
        const posix_spawnattr_t* attributes, List arguments, List environment)) {               \
    const ExecArguments exec(path, arguments, environment);                                     \
    Pins pins(actions, sizeof *actions); /* the child reads these with signals blocked */       \
    pins.add(attributes, sizeof *attributes);                                                   \
    pins.add(child, sizeof *child);                                                             \
    wire_environment();                                                                         \
    if (IS_MISSING(name)) return ENOSYS;                                                        \
    if (exec.failed) return ENOMEM;                                                             \
    return NEXT(name)(child, exec.path, actions, attributes, exec.arguments, exec.environment); \
  }
HOOK_SPAWN(posix_spawn)
HOOK_SPAWN(posix_spawnp)
// These are from glibc 2.39, and give a descriptor in place of the child's id.
HOOK_SPAWN(pidfd_spawn)
HOOK_SPAWN(pidfd_spawnp)

HOOK(int, system, (const char* command)) {
  return with_shell(command, [&] { return NEXT(system)(command); });
}
HOOK(FILE*, popen, (const char* command, const char* mode)) {
  return with_shell(command, [&] { return NEXT(popen)(command, mode); });
}

}  // namespace ebbtide::preload
