// Gives the program's anonymous mappings their protections, base page by base page, under an engine
// that knows only whole pages.
//
// It stands between the engine and the host's memory. A page that is all readable and writable
// passes through. Of any other, only the parts that the program may touch are mapped at its
// address, and the rest of the frame stays parked. So the kernel itself refuses a touch, or a
// system call, of a guard page or a hole, and may have a mapping of its own within the page.
// Such a page is evicted like any other, but never split.
//
// The *mask lock* is the innermost of all, and every caller has signals blocked. A page that the
// kernel leaves half moved cannot be put right, so that stops the job.
#pragma once

#include "backend/host/host_backend.hpp"
#include "platform/sync.hpp"
#include "preload/engine/mapping_table.hpp"

namespace ebbtide::preload {

bool is_all_zeros(Range range);

class MaskedBackend final : public Backend {
 public:
  explicit MaskedBackend(HostBackend& host) : host_(host) {}

  const MappingTable& table() const { return table_; }

  // These need the regions lock. No page that they change may be split, unless it stays readable
  // and writable. None of them changes what a frame holds.
  [[nodiscard]] bool open_zone(Range zone);
  // Keeps the pages under the range from being split, until the next call.
  void keep_whole(Range range);
  // A mapping of the kernel's that lies there is removed.
  void set(Range range, Mapping kind);
  void set_touched(Address page, bool is_touched);
  // `map()` has the kernel put a mapping there, and returns its start or a negative errno.
  template <class Map>
  long give_to_kernel(Range range, const Map& map);
  // Turns a paged run into the kernel's own memory, without a copy. It lies in one page, which the
  // caller has pinned for writing. With `trims` its zeros are freed, and it is unmapped meanwhile.
  void hand_over(Run run, bool trims);

  Range space() const override { return host_.space(); }
  std::size_t page_size() const override { return host_.page_size(); }

  Status create_frame(Frame& frame) override { return host_.create_frame(frame); }
  void destroy_frame(Frame frame) override { host_.destroy_frame(frame); }
  Status attach(Frame frame, Address page, Access access) override;
  Status park(Frame frame, Address page) override;
  Status protect(Frame frame, Address page, Access access) override;
  Status vacate(Address page) override;
  bool lend_zeros(Address page) override;
  Status hand_to_kernel(Range range) override { return host_.hand_to_kernel(range); }

  Status prepare(Frame frame, bool zeroed) override { return host_.prepare(frame, zeroed); }
  std::byte* host_view(Frame frame) override { return host_.host_view(frame); }
  Status copy_in(Frame frame, std::size_t offset, const std::byte* from, std::size_t size) override;
  Status copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) override {
    return host_.copy_out(frame, offset, to, size);
  }
  Status clear(Range range) override;

  void hold_spare_mappings() override { host_.hold_spare_mappings(); }
  void release_spare_mappings() override { host_.release_spare_mappings(); }

  SubpageBackend* start_subpages() override { return host_.start_subpages(); }
  Status open_for_subpages(Address page, SubpageBackend& method) override {
    return host_.open_for_subpages(page, method);
  }
  void after_fork_in_child() override { host_.after_fork_in_child(); }
  bool may_split(Address page) override;

 private:
  // What the engine has put behind a page.
  struct View {
    enum class Of : std::uint8_t { kNothing, kZeros, kFrame };
    Of of = Of::kNothing;
    Access access = Access::kRead;
    Frame frame = 0;
  };

  bool is_in_zone(Address address) const { return table_.zone().contains(address); }
  View& view_at(Address address) { return views_[(address - table_.zone().start) / page_size()]; }
  bool is_plain(Address page) const;
  template <class Whole, class Parts>
  Status change_view(Address page, View before, View after, const Whole& whole, const Parts& parts);
  template <class Visit>
  void for_each_limit(Range part, const Visit& visit) const;

  Range parked_part(Frame frame, Range part);
  void change_limit(const View& view, Range part, int before, int after);
  void show(Range range, bool is_shown);
  void record(Range range, Mapping kind);

  HostBackend& host_;
  Mutex lock_;
  MappingTable table_;
  MappedArray<View> views_;
  Range kept_whole_;
};

template <class Map>
long MaskedBackend::give_to_kernel(Range range, const Map& map) {
  const Locked locked(lock_);
  const MappingTable::Change change(table_);
  show(range, false);
  const long result = map();
  if (result >= 0) {
    record(range, Mapping::kKernel);
  } else {
    show(range, true);
  }
  return result;
}

}  // namespace ebbtide::preload
