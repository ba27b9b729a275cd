// Telling the residency engine what is to come.
#include "device/device.hpp"

namespace ebbtide {

Outcome Device::journal(Journal*& journal) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  journal = &residency_->foresight().journal();
  return residency_->start_foresight(nullptr, false);
}

Outcome Device::learn() {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  EBBTIDE_CHECK(residency_->start_foresight(nullptr, false));
  learning_ = true;
  return {};
}

Outcome Device::tick(Range block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  residency_->foresight().follower().tick(block);
  residency_->watch();
  return {};
}

}  // namespace ebbtide
