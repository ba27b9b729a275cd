// A vendor's library, loaded at run time so that one wheel serves machines with and without it.
#pragma once

#include <string>
#include <vector>

#include "base/status.hpp"

namespace ebbtide {

// Never unloaded: drivers keep threads and exit handlers.
class DriverLibrary {
 public:
  enum class Need : std::uint8_t { kRequired, kOptional };

  explicit DriverLibrary(const char* name);

  // Empty if the library and all its required symbols were found.
  const std::string& problem() const { return problem_; }
  const std::vector<const char*>& symbols() const { return symbols_; }
  // "cuMemMap in libcuda.so.1 failed with error 2"
  std::string describe(Status failed) const;
  // The vendor's own result.
  static int code_of(Status status) { return status.error & kCodeMask; }

  // A function that returns 0 or an error code. A failed Status says which function it was.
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
