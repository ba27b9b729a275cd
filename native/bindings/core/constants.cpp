// What Python and C++ must agree on. Python defines none of these values itself.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "bindings/core/bindings.hpp"
#include "ledger/protocol.hpp"
#include "prediction/journal.hpp"

namespace nb = nanobind;

namespace ebbtide::bindings {
namespace {

void bind_event_kinds(nb::module_& module) {
  nb::enum_<EventKind>(module, "EventKind", nb::is_arithmetic())
      .value("START", EventKind::kStart)
      .value("SPACE", EventKind::kSpace)
      .value("ALLOCATE", EventKind::kAllocate)
      .value("FREE", EventKind::kFree)
      .value("RESIZE", EventKind::kResize)
      .value("READ", EventKind::kRead)
      .value("WRITE", EventKind::kWrite)
      .value("FIRST_WRITE", EventKind::kFirstWrite)
      .value("ZERO", EventKind::kZero)
      .value("DISCARD", EventKind::kDiscard)
      .value("MAP_FILE", EventKind::kMapFile)
      .value("TICKS", EventKind::kTicks)
      .value("SITE", EventKind::kSite)
      .value("END", EventKind::kEnd);
}

void bind_job_reference(nb::module_& module) {
  module.attr("JOB_VARIABLE") = kJobVariable;
  module.def("format_job_reference",
             [](std::uint64_t inode, std::size_t smallest_managed, const nb::bytes& path) {
               const Text text = format_job_reference({inode, smallest_managed, path.c_str()});
               return nb::bytes(text.c_str());
             });
  module.def("parse_job_reference", [](const nb::bytes& text) -> std::optional<nb::tuple> {
    const std::optional<JobReference> job = parse_job_reference(text.c_str());
    if (!job) return std::nullopt;
    return nb::make_tuple(job->inode, job->smallest_managed, nb::bytes(job->path));
  });
}

}  // namespace

void bind_constants(nb::module_& module) {
  module.attr("STOPPED_PREFIX") = kStoppedPrefix;
  module.attr("STOPPED_STATUS") = kStoppedStatus;
  module.attr("SMALLEST_MANAGED") = kSmallestManaged;
  module.attr("SMALLEST_MEDIUM") = kSmallestMedium;
  module.attr("HUGE_PAGE") = kHugePage;
  bind_event_kinds(module);
  bind_job_reference(module);
}

}  // namespace ebbtide::bindings
