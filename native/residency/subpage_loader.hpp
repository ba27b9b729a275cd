// Brings subpages back: a run around a miss, the runs further along a stride, or the whole page.
//
// Every call needs the residency lock. Only load() and join() release it.
#pragma once

#include "policy/stride.hpp"
#include "residency/subpage_room.hpp"
#include "residency/subpage_transfer.hpp"
#include "storage/packing_choice.hpp"
#include "storage/storage.hpp"

namespace ebbtide {

class SubpageLoader {
 public:
  struct Run {
    SubpageId first;
    std::size_t count = 1;
    std::size_t length = 1;  // what `count` would be if nothing were in the way
    bool continues_earlier = false;
    bool longer_would_have_served = false;
    bool is_page_better = false;
  };

  SubpageLoader(Pages& pages, Policy& policy, Storage& storage, Backend& backend,
                Subpages& subpages, SubpageRoom& room, BatchPool& batches, PackingChoice& packings)
      : pages_(pages),
        policy_(policy),
        storage_(storage),
        backend_(backend),
        subpages_(subpages),
        room_(room),
        batches_(batches),
        packings_(packings) {}

  // Whether a miss should join this split page at once. Its use may have changed since its split.
  bool is_wanted_whole(const Page& page);
  // For a miss of a subpage that is neither resident nor in transit. The run is at most `max_count`
  // long, and holds only such subpages.
  Run choose_run(Page& page, Address address, const Stride& stride, std::size_t max_count);
  // Whether reading along the stride would take longer than reading whole pages.
  bool is_too_fine(const Stride& stride, const Run& run) const;
  // Whether a touch of a whole page continues a stride that is better read in subpages.
  bool is_wide_step(const Stride& stride, Address address) const;
  // There must be room for the run. It does nothing, and clears `progress`, if no batch is free.
  Status load(Address address, Access access, Run run, const Stride& stride, bool& progress);
  // Fills the frame for a busy page, which becomes parked in it.
  Status join(Page& page, Frame frame);
  void record_page_read();

 private:
  const Subpage* neighbour(const Page& page, SubpageId id, int step);
  bool continues_whole_page(const Page& page, SubpageId id, int step);
  std::size_t latency_in_subpages() const;
  std::size_t longest_run() const;
  void extend(Run& run, int step, std::size_t count, bool may_read_disk);
  void add_run(SubpageTransfer& transfer, Run run, SubpageId missed, Access access);
  void add_along_stride(SubpageTransfer& transfer, SubpageBatch& batch, const Stride& stride,
                        Access access);
  void record_miss(SubpageId id, Run run);
  void record_hit(const Subpage& subpage, std::size_t count, double disk_time);
  Status install(SubpageTransfer& transfer, SubpageBatch& batch, std::size_t& installed);
  Status assemble(Page& page, Frame frame);

  Pages& pages_;
  Policy& policy_;
  Storage& storage_;
  Backend& backend_;
  Subpages& subpages_;
  SubpageRoom& room_;
  BatchPool& batches_;
  PackingChoice& packings_;
};

}  // namespace ebbtide
