#include "preload/hooks/drivers.hpp"

#include <dlfcn.h>

#include "preload/hooks/dma.hpp"
#include "preload/memory/pins.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {
namespace {

bool is_our_symbol(void* function) {
  Dl_info library{};
  return dladdr(function, &library) != 0 && library.dli_fname == library_path();
}

// A call in a library that may be loaded privately, where RTLD_NEXT does not look.
struct DriverCall {
  const char* name;
  Function hook;  // not by way of the symbol, which the driver has too
  std::atomic<Function> real;

  void find(const void* caller) {
    if (real != nullptr) return;
    void* found = look_up(RTLD_NEXT, name);
    Dl_info library{};
    if (found == nullptr && dladdr(caller, &library) != 0) {
      if (void* handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD)) {
        found = look_up(handle, name);
      }
    }
    if (found != nullptr && !is_our_symbol(found)) real = reinterpret_cast<Function>(found);
  }
};

bool wire_words(long start, long size, const char* call) {
  return wire(bytes_at(start), size, call);
}
bool wire_list(long list, long count) {
  return wire_ring_buffers(reinterpret_cast<const iovec*>(list), count);
}
bool may_use_ring() { return may_use("io_uring", ENOSYS); }

// The name, whether the call may go ahead, and what it returns if not: the library's own code for
// being out of memory, or unsupported. liburing is here because it makes its system calls inline.
#define DRIVER_CALLS(X)                                       \
  X(cudaHostRegister, wire_words(a, b, call), 2)              \
  X(cuMemHostRegister, wire_words(a, b, call), 2)             \
  X(cuMemHostRegister_v2, wire_words(a, b, call), 2)          \
  X(hipHostRegister, wire_words(a, b, call), 2)               \
  X(aclrtHostRegister, wire_words(a, b, call), 207001)        \
  X(aclrtHostRegisterV2, wire_words(a, b, call), 207001)      \
  X(ibv_reg_mr, wire_words(b, c, call), 0)                    \
  X(ibv_reg_mr_iova, wire_words(b, c, call), 0)               \
  X(ibv_reg_mr_iova2, wire_words(b, c, call), 0)              \
  X(io_uring_setup, may_use_ring(), -ENOSYS)                  \
  X(io_uring_queue_init, may_use_ring(), -ENOSYS)             \
  X(io_uring_queue_init_params, may_use_ring(), -ENOSYS)      \
  X(io_uring_queue_init_mem, may_use_ring(), -ENOSYS)         \
  X(io_uring_register_buffers, wire_list(b, c), -ENOMEM)      \
  X(io_uring_register_buffers_tags, wire_list(b, d), -ENOMEM) \
  X(io_uring_register_buffers_update_tag, wire_list(c, e), -ENOMEM)

#define DEFINE_DRIVER_CALL(name, admitted, refused)                   \
  long guard_##name SIX_WORDS;                                        \
  constinit DriverCall driver_##name{#name, &guard_##name, {}};       \
  long guard_##name SIX_WORDS {                                       \
    [[maybe_unused]] constexpr const char* call = #name "()";         \
    const Function real = driver_##name.real;                         \
    if (real != nullptr && (admitted)) return real(a, b, c, d, e, f); \
    errno = ENOMEM;                                                   \
    return refused;                                                   \
  }
DRIVER_CALLS(DEFINE_DRIVER_CALL)

// A statically linked CUDA runtime gets these two from dlsym, and all other calls from them. They
// are asked for a base name and a CUDA version, which together choose the function.
void redirect_by_version(std::string_view name, void** function, int version) {
  if (name == "cuGetProcAddress" && version >= 12000) name = "cuGetProcAddress_v2";
  if (name == "cuMemHostRegister" && version >= 6050) name = "cuMemHostRegister_v2";
  if (*function != nullptr) *function = redirect_driver_call(name, *function);
}

#define DEFINE_LOOK_UP(name)                                                             \
  long guard_##name SIX_WORDS;                                                           \
  constinit DriverCall driver_##name{#name, &guard_##name, {}};                          \
  long guard_##name SIX_WORDS {                                                          \
    const long result = driver_##name.real.load()(a, b, c, d, e, f);                     \
    if (static_cast<int>(result) == 0) {                                                 \
      redirect_by_version(reinterpret_cast<const char*>(a), reinterpret_cast<void**>(b), \
                          static_cast<int>(c));                                          \
    }                                                                                    \
    return result;                                                                       \
  }
DEFINE_LOOK_UP(cuGetProcAddress)
DEFINE_LOOK_UP(cuGetProcAddress_v2)

}  // namespace

#define EXPORT_DRIVER_CALL(name, admitted, refused)  \
  EXPORT(long, name, SIX_WORDS)                      \
  long hook_##name SIX_WORDS {                       \
    driver_##name.find(__builtin_return_address(0)); \
    return guard_##name(a, b, c, d, e, f);           \
  }
DRIVER_CALLS(EXPORT_DRIVER_CALL)

void* redirect_driver_call(std::string_view name, void* function) {
#define LIST_DRIVER_CALL(name, admitted, refused) , &driver_##name
  for (DriverCall* call :
       {&driver_cuGetProcAddress, &driver_cuGetProcAddress_v2 DRIVER_CALLS(LIST_DRIVER_CALL)}) {
    if (call->name != name || is_our_symbol(function)) continue;
    call->real = reinterpret_cast<Function>(function);
    return reinterpret_cast<void*>(call->hook);
  }
  return function;
}

}  // namespace ebbtide::preload
