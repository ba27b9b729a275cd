// Chooses how the host maps subpages: the best method that this process finds to work.
#pragma once

#include "backend/host/guard_subpages.hpp"
#include "backend/host/mapped_subpages.hpp"
#include "backend/host/userfault_subpages.hpp"
#include "platform/capabilities.hpp"

namespace ebbtide {

class HostSubpages {
 public:
  // Tries `best`, and then each worse method. The descriptor is opened now, and not at the first
  // split, which may happen in the child of a vfork with descriptors of its own.
  void open(SubpageMethod best, Range space, std::size_t page_size, int numa_node);
  // A child whose method no longer works fails to split pages.
  void reopen_in_child();

  SubpageMethod method() const { return method_; }
  // Call it before the first split. The method may still change for the worse here.
  SubpageBackend& start();
  Descriptor& descriptor() { return file_; }

 private:
  bool try_to_open(SubpageMethod method);

  SubpageMethod method_ = SubpageMethod::kMappings;
  Range space_;
  std::size_t page_size_ = 0;
  Descriptor file_;
  UserfaultSubpages userfaults_{file_};
  GuardSubpages guards_{file_};
  MappedSubpages mappings_;
};

}  // namespace ebbtide
