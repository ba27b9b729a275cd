#include "backend/accelerator/driver_library.hpp"

#include <dlfcn.h>

namespace ebbtide {

DriverLibrary::DriverLibrary(const char* name)
    : name_(name), handle_(dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) problem_ = "cannot load " + name_ + " (" + dlerror() + ")";
}

void* DriverLibrary::resolve(const char* symbol, Need need) {
  symbols_.push_back(symbol);
  void* address = handle_ != nullptr ? dlsym(handle_, symbol) : nullptr;
  if (address == nullptr && need == Need::kRequired && problem_.empty()) {
    problem_ = name_ + " is too old: it has no " + symbol;
  }
  return address;
}

std::string DriverLibrary::describe(Status failed) const {
  constexpr int kSignBit = 1 << (kCodeBits - 1);
  const int code = (code_of(failed) ^ kSignBit) - kSignBit;
  return std::string(symbols_[failed.error >> kCodeBits]) + " in " + name_ + " failed with error " +
         std::to_string(code);
}

}  // namespace ebbtide
