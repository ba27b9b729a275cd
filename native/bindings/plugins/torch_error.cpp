#include "bindings/plugins/torch_error.hpp"

#include <cxxabi.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <typeinfo>

namespace ebbtide::plugins {
namespace {

// c10::SourceLocation.
struct SourceLocation {
  const char* function;
  const char* file;
  std::uint32_t line;
};
using Constructor = void (*)(void* self, SourceLocation where, std::string message);

// The error adds nothing to its base, c10::Error. Older releases export only the base's
// constructor. Its name spells out the arguments, so one that is found takes ours.
constexpr const char* kConstructor =
    "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
constexpr const char* kType = "_ZTIN3c1016OutOfMemoryErrorE";
constexpr std::size_t kMoreThanItsSize = 1024;

#if defined(_GLIBCXX_USE_CXX11_ABI) && _GLIBCXX_USE_CXX11_ABI
constexpr bool kHasTheSameStrings = true;
#else
constexpr bool kHasTheSameStrings = false;
#endif

std::atomic<Constructor> constructor;
std::atomic<std::type_info*> type;

}  // namespace

bool find_torch_out_of_memory() {
  void* library = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr || !kHasTheSameStrings) return false;
  constructor = reinterpret_cast<Constructor>(dlsym(library, kConstructor));
  if (constructor != nullptr) type = static_cast<std::type_info*>(dlsym(library, kType));
  return type != nullptr;
}

void throw_torch_out_of_memory(const char* message) {
  if (type == nullptr) return;
  void* error = abi::__cxa_allocate_exception(kMoreThanItsSize);
  constructor.load()(error, {"ebbtide_allocate", "ebbtide", 0}, message);
  abi::__cxa_throw(error, type,
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

}  // namespace ebbtide::plugins
