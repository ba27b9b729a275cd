#include "backend/host/userfault_subpages.hpp"

#include <cstring>

#include "backend/host/mapping.hpp"
#include "platform/userfaults.hpp"

namespace ebbtide {

bool UserfaultSubpages::open() {
  holder_.forget();
  file_.close();
  return AsyncIo::is_supported() && sys::open_userfaults(file_) == 0;
}

Status UserfaultSubpages::open_page(Range page) {
  if (!secure()) return mapping(-EAGAIN);
  sys::advise(page, MADV_NOHUGEPAGE);
  // A child made without the fork handlers would not be watched, and so would read zeros.
  EBBTIDE_TRY(mapping(sys::advise(page, MADV_DONTFORK)));
  EBBTIDE_TRY(mapping(sys::watch_userfaults(file_, page)));
  return mapping(sys::protect(page, sys::kReadWrite));
}

Status UserfaultSubpages::install(Range run, const std::byte* from, Access access,
                                  std::size_t& installed) {
  for (installed = 0; installed < run.size;) {
    const long filled = sys::fill_missing(file_, Range::between(run.start + installed, run.end()),
                                          from + installed, access == Access::kWrite);
    EBBTIDE_TRY(mapping(filled));
    installed += filled;
  }
  return {};
}

Status UserfaultSubpages::seal_and_copy(Range run, Access access, std::byte* to) {
  if (access == Access::kWrite) EBBTIDE_TRY(seal(run));
  std::memcpy(to, bytes_at(run.start), run.size);
  return {};
}

Status UserfaultSubpages::reopen(Range run, Access access) {
  return mapping(sys::set_writable(file_, run, access == Access::kWrite));
}

Status UserfaultSubpages::remove(Range run) { return mapping(sys::advise(run, MADV_DONTNEED)); }

std::size_t UserfaultSubpages::remove_together(std::span<const Range> runs) {
  return sys::advise_all(runs, MADV_DONTNEED);
}

}  // namespace ebbtide
