#include "bindings/core/bindings.hpp"

NB_MODULE(_core, module) {
  ebbtide::bindings::bind_codecs(module);
  ebbtide::bindings::bind_subpages(module);
  ebbtide::bindings::bind_constants(module);
  ebbtide::bindings::bind_ledger(module);
  ebbtide::bindings::bind_journal(module);
  ebbtide::bindings::bind_simulation(module);
}
