#include "guest/registration.hpp"

#include <aio.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <ucontext.h>

#include <algorithm>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <cstring>

#include "guest/hook.hpp"
#include "guest/pins.hpp"
#include "guest/report.hpp"

namespace ebbtide::guest {
namespace {

int fail(int error) {
  errno = error;
  return -1;
}

// A call in a library that may be loaded privately, where RTLD_NEXT does not look.
struct DriverCall {
  const char* name;
  void* hook;
  std::atomic<void*> real;

  void* find(const void* caller) {
    if (void* known = real) return known;
    void* found = look_up(RTLD_NEXT, name);
    Dl_info library{};
    if (found == nullptr && dladdr(caller, &library) != 0) {
      if (void* handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD)) {
        found = look_up(handle, name);
      }
    }
    if (found != hook) real = found;
    return real;
  }
};

using Function = long (*)(long, long, long, long, long, long);

bool wire_request(const aiocb* request) {
  return request == nullptr || (wire(request, sizeof *request, "aio") &&
                                wire(request->aio_buf, request->aio_nbytes, "aio"));
}

}  // namespace

bool may_use(const char* facility, int refusal) {
  if (job_reference() == nullptr) return true;
  const char* vouched = std::getenv("EBBTIDE_ALLOW_DMA");
  if (vouched != nullptr && std::strcmp(vouched, "1") == 0) return true;
  static std::atomic<bool> said;
  Text words;
  words << "refused " << facility
        << ": it would reach paged memory behind the pager's back. If the program gives it only "
           "memory that it has mapped or registered itself, set EBBTIDE_ALLOW_DMA=1.";
  say_once(said, words.c_str());
  errno = refusal;
  return false;
}

bool may_open(const char* path) {
  if (path == nullptr || job_reference() == nullptr || std::strncmp(path, "/dev/", 5) != 0) {
    return true;
  }
  const std::string_view device = path + 5;
  if (device.starts_with("infiniband/")) return may_use("RDMA", EACCES);
  if (device == "nvidiactl" || device == "kfd" || device == "davinci_manager") {
    static std::atomic<bool> said;
    say_once(said,
             "the program uses an accelerator. Arrays that it registers with the driver are kept "
             "in place only if the driver's library is linked dynamically.");
  }
  return true;
}

// `refused` is the call's own code for being out of memory.
#define DRIVER_CALLS(X)              \
  X(cudaHostRegister, a, b, 2)       \
  X(cuMemHostRegister, a, b, 2)      \
  X(cuMemHostRegister_v2, a, b, 2)   \
  X(hipHostRegister, a, b, 2)        \
  X(aclrtHostRegister, a, b, 207001) \
  X(ibv_reg_mr, b, c, 0)             \
  X(ibv_reg_mr_iova, b, c, 0)        \
  X(ibv_reg_mr_iova2, b, c, 0)

// Leaves the hook's address reachable without going through the symbol, which the driver has too.
#define DEFINE_DRIVER_CALL(name, start, size, refused)                                   \
  static long register_##name(long a, long b, long c, long d, long e, long f);           \
  static DriverCall driver_##name{#name, reinterpret_cast<void*>(&register_##name), {}}; \
  static long register_##name(long a, long b, long c, long d, long e, long f) {          \
    const auto real = reinterpret_cast<Function>(driver_##name.real.load());             \
    if (real != nullptr && wire(bytes_at(start), size, #name "()")) {                    \
      return real(a, b, c, d, e, f);                                                     \
    }                                                                                    \
    errno = ENOMEM;                                                                      \
    return refused;                                                                      \
  }                                                                                      \
  EXPORT(long, name, (long a, long b, long c, long d, long e, long f))                   \
  long hook_##name(long a, long b, long c, long d, long e, long f) {                     \
    driver_##name.find(__builtin_return_address(0));                                     \
    return register_##name(a, b, c, d, e, f);                                            \
  }
DRIVER_CALLS(DEFINE_DRIVER_CALL)

// liburing makes its system calls inline.
#define HOOK_RING(name)                                                  \
  static DriverCall driver_##name{#name, nullptr, {}};                   \
  EXPORT(long, name, (long a, long b, long c, long d, long e, long f))   \
  long hook_##name(long a, long b, long c, long d, long e, long f) {     \
    void* real = driver_##name.find(__builtin_return_address(0));        \
    if (real == nullptr || !may_use("io_uring", ENOSYS)) return -ENOSYS; \
    return reinterpret_cast<Function>(real)(a, b, c, d, e, f);           \
  }
HOOK_RING(io_uring_queue_init)
HOOK_RING(io_uring_queue_init_params)

void* redirect_registration(const char* name, void* function) {
#define LIST_DRIVER_CALL(name, start, size, refused) &driver_##name,
  for (DriverCall* call : {DRIVER_CALLS(LIST_DRIVER_CALL)}) {
    if (std::strcmp(call->name, name) != 0 || function == look_up(RTLD_DEFAULT, name)) continue;
    call->real = function;
    return call->hook;
  }
  return function;
}

HOOK(int, mlock, (const void* start, size_t size)) {
  return wire(start, size, "mlock()") ? NEXT(mlock)(start, size) : fail(ENOMEM);
}
HOOK(int, mlock2, (const void* start, size_t size, unsigned flags)) {
  return wire(start, size, "mlock2()") ? NEXT(mlock2)(start, size, flags) : fail(ENOMEM);
}
HOOK(int, mlockall, (int flags)) {
  if (job_reference() == nullptr) return NEXT(mlockall)(flags);
  static std::atomic<bool> said;
  say_once(said, "refused mlockall(): nothing could be paged. Lock single buffers with mlock().");
  return fail(ENOMEM);
}

#define HOOK_AIO(name)                                                 \
  HOOK(int, name, (aiocb * request)) {                                 \
    return wire_request(request) ? NEXT(name)(request) : fail(EAGAIN); \
  }
HOOK_AIO(aio_read)
HOOK_AIO(aio_read64)
HOOK_AIO(aio_write)
HOOK_AIO(aio_write64)

#define HOOK_AIO_LIST(name)                                                        \
  HOOK(int, name, (int mode, aiocb* const* list, int count, sigevent* event)) {    \
    const bool wired = std::all_of(list, list + std::max(count, 0), wire_request); \
    return wired ? NEXT(name)(mode, list, count, event) : fail(EAGAIN);            \
  }
HOOK_AIO_LIST(lio_listio)
HOOK_AIO_LIST(lio_listio64)

// The kernel writes signal frames to a stack, so a stack cannot be brought back by a signal.

HOOK(int, pthread_attr_setstack, (pthread_attr_t * attributes, void* start, size_t size)) {
  if (!wire(start, size, "a thread's stack")) return ENOMEM;
  return NEXT(pthread_attr_setstack)(attributes, start, size);
}

HOOK(int, sigaltstack, (const stack_t* stack, stack_t* old)) {
  Pins pins(stack, sizeof *stack);
  pins.add(old, sizeof *old);
  const bool enables = stack != nullptr && (stack->ss_flags & SS_DISABLE) == 0;
  if (enables && !wire(stack->ss_sp, stack->ss_size, "a signal stack")) return fail(ENOMEM);
  return NEXT(sigaltstack)(stack, old);
}

HOOK(void, makecontext, (ucontext_t * context, void (*body)(), int count, ...)) {
  wire_or_stop(context->uc_stack.ss_sp, context->uc_stack.ss_size, "a coroutine's stack");
  wire_or_stop(context, sizeof *context, "a coroutine's context");
  sigdelset(&context->uc_sigmask, SIGSEGV);
  std::array<long, 16> words{};
  va_list arguments;
  va_start(arguments, count);
  for (int index = 0; index < std::min<int>(count, words.size()); ++index) {
    words[index] = va_arg(arguments, long);
  }
  va_end(arguments);
  std::apply([&](auto... word) { NEXT(makecontext)(context, body, count, word...); }, words);
}

// Only the top of this stack is known.
HOOK(int, clone,
     (int (*body)(void*), std::byte* top, int flags, void* argument, pid_t* parent_id,
      void* storage, pid_t* child_id)) {
  constexpr std::size_t kUsualStack = 1 * kMiB;
  if (is_managed(top - 1) && !wire(top - kUsualStack, kUsualStack, "a child's stack")) {
    return fail(ENOMEM);
  }
  return NEXT(clone)(body, top, flags, argument, parent_id, storage, child_id);
}

}  // namespace ebbtide::guest
