#include "preload/memory/inquiry.hpp"

#include "platform/thread.hpp"
#include "preload/budget/growth_timer.hpp"
#include "preload/memory/anonymous_access.hpp"
#include "preload/memory/heap.hpp"
#include "preload/python/lines.hpp"

namespace ebbtide::preload {
namespace {

std::atomic<Address> waiting_thread{0};
std::atomic<Address> awaited_address{0};

void* answer(void* address) {
  stop_growth_timer();
  Inquiry& inquiry = engine().ledger.totals().inquiry;
  const Heap::Origin block =
      anonymous::is_in_zone(address) ? Heap::Origin{} : heap().origin_of(address_of(address));
  inquiry.block_bytes = static_cast<std::int64_t>(block.size);
  inquiry.allocating_line = block.line;
  inquiry.waiting_line = users_line(waiting_thread);
  inquiry.stage = Inquiry::Stage::kAnswered;
  return nullptr;
}

}  // namespace

void note_wait(Address address) {
  std::atomic<Inquiry::Stage>& stage = engine().ledger.totals().inquiry.stage;
  Inquiry::Stage asked = Inquiry::Stage::kAsked;
  if (stage != asked || !stage.compare_exchange_strong(asked, Inquiry::Stage::kTaken)) return;
  waiting_thread = noted_python_thread();
  awaited_address = address;
}

void answer_inquiry_if_due() {
  const Address address = awaited_address.exchange(0);
  if (address == 0) return;
  if (const std::optional<pthread_t> thread = start_thread(answer, bytes_at(address))) {
    pthread_detach(*thread);
  }
}

}  // namespace ebbtide::preload
