#include "backend/host/mapped_subpages.hpp"

#include <cstring>

#include "backend/host/mapping.hpp"

namespace ebbtide {

Status MappedSubpages::install(Range run, const std::byte* from, Access access,
                               std::size_t& installed) {
  installed = 0;
  const long start = sys::map({0, run.size}, sys::kReadWrite, sys::kLazyZeros);
  EBBTIDE_TRY(mapping(start));
  const Range staged{static_cast<Address>(start), run.size};
  Status status = numa_node_ < 0 ? Status{} : mapping(sys::bind_to_node(staged, numa_node_));
  if (status.ok()) {
    sys::populate(staged);
    std::memcpy(bytes_at(staged.start), from, run.size);
    if (access != Access::kWrite) status = reopen(staged, access);
  }
  if (status.ok()) status = mapping(sys::move(staged, run.start));
  if (status.ok()) {
    installed = run.size;
  } else {
    sys::unmap(bytes_at(staged.start), staged.size);
  }
  return status;
}

Status MappedSubpages::seal_and_copy(Range run, Access access, std::byte* to) {
  if (access == Access::kWrite) EBBTIDE_TRY(reopen(run, Access::kRead));
  std::memcpy(to, bytes_at(run.start), run.size);
  return {};
}

Status MappedSubpages::reopen(Range run, Access access) { return protect_range(run, access); }

Status MappedSubpages::remove(Range run) { return mapping(sys::map_zeros_over(run, PROT_NONE)); }

}  // namespace ebbtide
