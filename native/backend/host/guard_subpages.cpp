#include "backend/host/guard_subpages.hpp"

#include "backend/host/mapping.hpp"

namespace ebbtide {
namespace {

Status whole_transfer(long moved, Range run) {
  return mapping(moved >= 0 && static_cast<std::size_t>(moved) != run.size ? -EIO : moved);
}

}  // namespace

bool GuardSubpages::open(Range space, std::size_t page_size) {
  space_ = space;
  page_size_ = page_size;
  const auto size = static_cast<std::int64_t>(space.size);
  if (Descriptor::may_reach(size) && file_.create("ebbtide-subpages") == 0 &&
      file_.truncate(size) == 0 && file_.identify(identity_) == 0 && works()) {
    return true;
  }
  file_.close();
  return false;
}

// The machine may be set to give files in memory huge pages, which would break the budget.
bool GuardSubpages::works() {
  const Range first{space_.start, sys::page_size()};
  const long start = file_.map(first.size);
  if (start < 0) return false;
  struct stat found{};
  const bool works = sys::set_guards({static_cast<Address>(start), first.size}) == 0 &&
                     file_.write_at("", 1, 0) == 1 && file_.stat(found) == 0 &&
                     static_cast<std::size_t>(found.st_blocks) * 512 == first.size;
  sys::unmap(bytes_at(start), first.size);
  return free_memory(first).ok() && works;
}

// The program can close our descriptor by a raw system call, and its number may be reused.
Status GuardSubpages::check_ownership() {
  return file_.is(identity_) ? Status{} : Status{Failure::kLedger, EBADF};
}

Status GuardSubpages::open_page(Range page) {
  EBBTIDE_TRY(check_ownership());
  EBBTIDE_TRY(mapping(file_.map_over(page, PROT_NONE, position(page))));
  sys::advise(page, MADV_NOHUGEPAGE);
  // A child made without the fork handlers would otherwise write to its parent's memory.
  EBBTIDE_TRY(mapping(sys::advise(page, MADV_DONTFORK)));
  EBBTIDE_TRY(seal(page));
  return protect_range(page, Access::kRead);
}

Status GuardSubpages::install(Range run, const std::byte* from, Access access,
                              std::size_t& installed) {
  installed = 0;
  EBBTIDE_TRY(check_ownership());
  EBBTIDE_TRY(whole_transfer(file_.write_at(from, run.size, position(run)), run));
  // From here on they count as resident, so that a marker that stays is only a seal.
  installed = run.size;
  return reopen(run, access);
}

Status GuardSubpages::seal(Range page) { return mapping(sys::set_guards(page)); }

Status GuardSubpages::seal_and_copy(Range run, Access, std::byte* to) {
  EBBTIDE_TRY(check_ownership());
  EBBTIDE_TRY(seal(run));
  return whole_transfer(file_.read_at(to, run.size, position(run)), run);
}

Status GuardSubpages::reopen(Range run, Access access) {
  if (access == Access::kWrite) {
    EBBTIDE_TRY(protect_range({round_down(run.start, page_size_), page_size_}, access));
  }
  EBBTIDE_TRY(mapping(sys::remove_guards(run)));
  sys::map_in(run);  // this is cheaper than a fault, and lets the kernel's figures show the memory
  return {};
}

Status GuardSubpages::remove(Range run) {
  EBBTIDE_TRY(seal(run));
  return free_memory(run);
}

Status GuardSubpages::free_memory(Range range) {
  EBBTIDE_TRY(check_ownership());
  return mapping(file_.punch_hole(position(range), static_cast<std::int64_t>(range.size)));
}

}  // namespace ebbtide
