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
  residency_->prediction().follower().set_declared(false);
  learning_ = true;
  return {};
}

Outcome Device::tick(Range block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  Follower& follower = residency_->prediction().follower();
  follower.set_declared(true);
  follower.tick(block);
  residency_->watch();
  return {};
}

template <class Begin>
Outcome Device::move_soon(Begin begin) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  const Status status = begin();
  if (residency_->needs_io_threads()) start_io_threads();
  return status;
}

Outcome Device::evict_soon(Range range) {
  return move_soon([&] { return residency_->evict_soon(range); });
}

Outcome Device::save_soon(Range range) {
  return move_soon([&] { return residency_->save_soon(range), Status{}; });
}

Outcome Device::load_soon(Range range) {
  return move_soon([&] { return residency_->prefetch(range), Status{}; });
}

}  // namespace ebbtide
