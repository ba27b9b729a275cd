// What `ebbtide doctor` reports about subpages.
#include "backend/host/host_subpages.hpp"
#include "bindings/core/bindings.hpp"
#include "ledger/protocol.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ebbtide::bindings {

void bind_subpages(nb::module_& module) {
  nb::enum_<SubpageMethod>(module, "SubpageMethod")
      .value("USERFAULTFD", SubpageMethod::kUserfaultfd)
      .value("GUARDS", SubpageMethod::kGuards)
      .value("MAPPINGS", SubpageMethod::kMappings);
  module.def(
      "find_subpage_method",
      [](SubpageMethod best) {
        HostSubpages subpages;
        subpages.open(best, {0, kTiB}, kHugePage, -1);
        subpages.start();
        return subpages.method();
      },
      "best"_a);
}

}  // namespace ebbtide::bindings
