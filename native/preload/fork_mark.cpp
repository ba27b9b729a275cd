#include "preload/fork_mark.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include "platform/memory.hpp"
#include "platform/system.hpp"

namespace ebbtide::preload {

Status ForkMark::set() {
  if (!is_wiped_) {
    word_ = static_cast<std::uint64_t*>(sys::map_private(sizeof *word_));
    if (word_ == nullptr) return {Failure::kMapping, ENOMEM};
    is_wiped_ = sys::call(SYS_madvise, word_, sizeof *word_, MADV_WIPEONFORK) == 0;
  }
  *word_ = kMark;
  if (is_wiped_) return {};
  // Linux before 4.14 and some sandboxes have only this, which costs a system call for each check.
  return status_of(sys::call(SYS_madvise, word_, sizeof *word_, MADV_DONTFORK), Failure::kMapping);
}

bool ForkMark::is_mapped() const {
  return sys::call(SYS_msync, word_, sizeof *word_, MS_ASYNC) != -ENOMEM;
}

}  // namespace ebbtide::preload
