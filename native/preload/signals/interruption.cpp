#include "preload/signals/interruption.hpp"

#include "preload/signals/deferral.hpp"

namespace ebbtide::preload {

long Interruption::call(long number, const Words& words, KernelMask mask) {
  if (delivery_) return kRestart;
  OpenCall open{number, words, mask, kAllButFaults, this};
  return make_open_call(open);
}

void Interruption::deliver_if_any(siginfo_t* info, ucontext_t* context) const {
  if (!delivery_) return;
  *info = info_;
  if (!defer(*delivery_, *info, *context)) deliver(*delivery_, info, context);
}

bool Interruption::take(const Delivery& delivery, const siginfo_t& info, ucontext_t& context) {
  const OpenCall* open = close_open_call(context);
  if (open == nullptr) return false;
  auto* owner = static_cast<Interruption*>(open->owner);
  // Only a reserved signal can follow another, and then it takes its turn on our stack.
  if (owner->delivery_) return false;
  owner->delivery_ = delivery;
  owner->info_ = info;
  return true;
}

}  // namespace ebbtide::preload
