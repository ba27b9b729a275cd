#include "backend/host/host_subpages.hpp"

namespace ebbtide {

void HostSubpages::open(SubpageMethod best, Range space, std::size_t page_size, int numa_node) {
  space_ = space;
  page_size_ = page_size;
  mappings_.bind_to(numa_node);
  for (const SubpageMethod method : {SubpageMethod::kUserfaultfd, SubpageMethod::kGuards}) {
    if (method < best || !try_to_open(method)) continue;
    method_ = method;
    return;
  }
}

void HostSubpages::reopen_in_child() {
  file_.forget_users();
  file_.close();
  try_to_open(method_);
}

bool HostSubpages::try_to_open(SubpageMethod method) {
  if (method == SubpageMethod::kGuards) return guards_.open(space_, page_size_);
  return method == SubpageMethod::kMappings || userfaults_.open();
}

SubpageBackend& HostSubpages::start() {
  if (method_ == SubpageMethod::kGuards) return guards_;
  if (method_ == SubpageMethod::kUserfaultfd && userfaults_.secure()) return userfaults_;
  method_ = SubpageMethod::kMappings;
  return mappings_;
}

}  // namespace ebbtide
