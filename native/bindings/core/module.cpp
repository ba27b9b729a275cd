#include "bindings/core/bindings.hpp"

NB_MODULE(_core, module) { ebbtide::bindings::bind_ledger(module); }
