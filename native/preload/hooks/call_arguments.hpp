// Readies the arguments of a trapped call for the kernel, by the call's shape (call_shapes.hpp).
// All of this is signal-safe.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "preload/memory/staging.hpp"
#include "preload/signals/masks.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {

// False if the call can be made just as it is. It takes no lock.
bool needs_preparing(std::string_view shape, const Words& words);
bool is_transfer(std::string_view shape);

// For any call but a transfer.
class CallArguments {
 public:
  CallArguments(std::string_view shape, const Words& given);

  const Words& words() const { return words_; }
  // As in Staging.
  [[nodiscard]] bool copy_back() const { return staging_.copy_back(); }

 private:
  struct MaskPair {
    Address mask;
    std::size_t size;
  };

  long prepare(char letter, std::size_t index, const Words& given);
  Address wait_with(Address mask);
  void pin_pointed_to(Address start, std::size_t size);

  Words words_;
  Staging staging_;
  std::array<Pins, 6> indirect_pins_;
  std::size_t indirect_count_ = 0;
  std::optional<WaitMask> wait_mask_;
  MaskPair mask_pair_{};
};

}  // namespace ebbtide::preload
