// Connects the residency engine's prediction to the library's planner and schedules.
#include "device/device.hpp"

namespace ebbtide {

Outcome Device::journal(Journal*& journal) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  journal = &residency_->prediction().journal();
  return residency_->start_prediction(nullptr, false);
}

Outcome Device::learn() {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  EBBTIDE_CHECK(residency_->start_prediction(nullptr, false));
  learning_ = true;
  return {};
}

Outcome Device::tick(Range block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  residency_->prediction().follower().tick(block);
  residency_->watch();
  return {};
}

}  // namespace ebbtide
