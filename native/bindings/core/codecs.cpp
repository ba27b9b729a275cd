// What `ebbtide doctor` reports about compression.
#include "storage/codecs.hpp"

#include "bindings/core/bindings.hpp"

namespace nb = nanobind;

namespace ebbtide::bindings {

void bind_codecs(nb::module_& module) {
  module.def("codec_versions", [] {
    static const Codecs codecs = [] {
      Codecs found;
      found.load();
      return found;
    }();
    nb::dict versions;
    for (const Codec codec : {Codec::kLz4, Codec::kZstd}) {
      const char* version = codecs.version(codec);
      versions[Codecs::origin(codec)] =
          version != nullptr ? nb::object(nb::str(version)) : nb::none();
    }
    return versions;
  });
}

}  // namespace ebbtide::bindings
