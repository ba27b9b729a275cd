// A vendor's library, loaded at run time so that one wheel serves machines with and without it.
// Nothing changes once its functions are constructed, so it needs no lock.
#pragma once

#include <string>
#include <vector>

#include "base/status.hpp"

namespace ebbtide {

// The library is never unloaded, because drivers keep threads and exit handlers.
class DriverLibrary {
 public:
  enum class Need : std::uint8_t { kRequired, kOptional };

  explicit DriverLibrary(const char* name);

  // This is empty if the library and all its required symbols were found.
  const std::string& problem() const { return problem_; }
  const std::vector<const char*>& symbols() const { return symbols_; }
  // Returns text such as "cuMemMap in libcuda.so.1 failed with error 2".
  std::string describe(Status failed) const;
  // Returns the vendor's own error code.
  static int code_of(Status status) { return status.error & kCodeMask; }

  // A function of the library that returns 0 or an error code. The `error` of a failed Status holds
  // the function's ordinal in its high bits, and the code in the low ones.
  template <class... Arguments>
  class Function {
   public:
    Function(DriverLibrary& library, const char* symbol, Need need = Need::kRequired)
        : ordinal_(static_cast<int>(library.symbols_.size())),
          call_(reinterpret_cast<int (*)(Arguments...)>(library.resolve(symbol, need))) {}

    bool exists() const { return call_ != nullptr; }
    int ordinal() const { return ordinal_; }
    Status operator()(Arguments... arguments) const {
      const int code = call_(arguments...);
      if (code == 0) return {};
      return {Failure::kDriver, (ordinal_ << kCodeBits) | (code & kCodeMask)};
    }

   private:
    int ordinal_;
    int (*call_)(Arguments...);
  };

 private:
  static constexpr int kCodeBits = 24;
  static constexpr int kCodeMask = (1 << kCodeBits) - 1;

  void* resolve(const char* symbol, Need need);

  std::string name_;
  void* handle_;
  std::string problem_;
  std::vector<const char*> symbols_;
};

}  // namespace ebbtide
