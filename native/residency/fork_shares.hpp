// The frames that parent and child have in common after a fork.
//
// Invariant: a fork-shared frame is read-only, and is charged to the job once. A write copies it
// into a private frame, unless the writer is its last holder.
//
// The kernel's own copy-on-write would split huge pages, and double memory without our seeing it.
// Only pinned pages are left to the kernel, since a system call may be writing to them. Both sides
// are charged for those.
//
// Every call needs the residency lock. Only evict() and shed() release it.
#pragma once

#include "policy/policy.hpp"
#include "residency/frames.hpp"
#include "storage/storage.hpp"

namespace ebbtide {

class ForkShares {
 public:
  ForkShares(Pages& pages, Policy& policy, Frames& frames, Storage& storage, Account& account)
      : pages_(pages), policy_(policy), frames_(frames), storage_(storage), account_(account) {}

  // Before a fork. Pages for which the ledger has no share left are left to the kernel.
  void share_all();
  // False if another process holds the frame too.
  bool make_private(Page& page);
  // For a frame that is parked, or no longer mapped.
  void release(Page& page, Frame frame);

  // This frees no memory until the other holders evict the page too, which it asks them to do.
  Status evict(Page& page);
  // The job's shared frames count as one more process, and have the same cap.
  bool are_over_budget() const;
  // Evicts one shared page, or makes it private.
  Status shed(bool& progress);
  // Evicts the pages that other holders have evicted, and keeps those that they have left.
  Status follow_other_holders();
  // Whether another holder has saved the page's contents.
  bool has_copy(const Page& page) const { return account_.ledger().has_copy(page.share); }

 private:
  Status share(Page& page);
  Status save_for_all_holders(Page& page);
  bool is_being_saved_elsewhere(const Page& page) const;

  Pages& pages_;
  Policy& policy_;
  Frames& frames_;
  Storage& storage_;
  Account& account_;
  std::int64_t changes_followed_ = 0;
};

}  // namespace ebbtide
