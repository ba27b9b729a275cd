// The locks that show which rows have a living process.
//
// A lock belongs to an open file description. So a parent can take one for a future child, and it
// ends at death or exec. It is a lock on one byte of the ledger's file where the kernel has those,
// and elsewhere on the whole of a file that the launcher keeps open for that row.
#include <fcntl.h>

#include "ledger/ledger.hpp"
#include "platform/text.hpp"

namespace ebbtide {

long Ledger::lock_row(Descriptor& lock, RowIndex index) {
  // Nobody shares a ledger of one row.
  if (settings().rows == 1) return index == 0 && rows_[0].taken ? -EAGAIN : 0;
  if (!has_lock_files()) return lock.lock_byte(index);
  Text path;
  path << settings().lock_files_path.data() << "/"
       << std::uint64_t{settings().first_lock_file + index};
  const long opened = lock.open(path.c_str(), O_RDWR);
  return opened < 0 ? opened : lock.lock_file();
}

bool Ledger::while_locked(RowIndex index, void (*work)(Ledger&, RowIndex)) {
  Descriptor lock_file;
  if (lock_row(has_lock_files() ? lock_file : file_, index) < 0) return false;
  work(*this, index);
  // Closing would not do, since a child of a vfork may have the descriptor too.
  if (has_lock_files()) {
    lock_file.unlock_file();
  } else {
    file_.unlock_byte(index);
  }
  return true;
}

}  // namespace ebbtide
