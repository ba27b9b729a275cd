#include "preload/engine/fork_mark.hpp"

#include "platform/memory.hpp"
#include "platform/system.hpp"

namespace ebbtide::preload {

Status ForkMark::set() {
  if (!is_wiped_) {
    word_ = static_cast<std::uint64_t*>(sys::map_private(sizeof *word_));
    if (word_ == nullptr) return {Failure::kMapping, ENOMEM};
    is_wiped_ = sys::advise({address_of(word_), sizeof *word_}, MADV_WIPEONFORK) == 0;
  }
  *word_ = kMark;
  if (is_wiped_) return {};
  // Linux before 4.14 and some sandboxes have only this, which costs a system call for each check.
  return status_of(sys::advise({address_of(word_), sizeof *word_}, MADV_DONTFORK),
                   Failure::kMapping);
}

}  // namespace ebbtide::preload
