// Reads pages before they are touched: by the plan if there is one, and else along runs.
//
// Every call needs the residency lock. Only read_next() and a guess that is given up release it.
#pragma once

#include "residency/loader.hpp"

namespace ebbtide {

class ReadAhead {
 public:
  ReadAhead(Pages& pages, Policy& policy, Frames& frames, SubpageLoader& subpages, Evictor& evictor,
            Reclaimer& reclaimer, Loader& loader, IoSignal& io)
      : pages_(pages),
        policy_(policy),
        frames_(frames),
        subpages_(subpages),
        evictor_(evictor),
        reclaimer_(reclaimer),
        loader_(loader),
        io_(io) {}

  // Has an I/O thread fill the page, if it is absent or split.
  void request(Page& page);
  void request_by_plan();
  void request_run_after(const Page& page);
  // For an I/O thread. Reads the oldest request, if a frame can be had without waiting.
  Status read_next(bool& progress);

 private:
  std::size_t unused_pages() const;
  bool is_worth_reading(const Page& page, bool joins_any = false) const;
  bool give_up_a_guess(std::size_t touches);

  Pages& pages_;
  Policy& policy_;
  Frames& frames_;
  SubpageLoader& subpages_;
  Evictor& evictor_;
  Reclaimer& reclaimer_;
  Loader& loader_;
  IoSignal& io_;
  std::size_t reading_ = 0;
};

}  // namespace ebbtide
