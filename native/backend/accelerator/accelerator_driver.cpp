#include "backend/accelerator/accelerator_driver.hpp"

#include <algorithm>
#include <bit>
#include <system_error>

#include "backend/accelerator/accelerator_backend.hpp"

namespace ebbtide {
namespace {

class AcceleratorDriver final : public Driver {
 public:
  AcceleratorDriver(std::unique_ptr<Accelerator> accelerator, std::size_t granularity)
      : accelerator_(std::move(accelerator)), granularity_(granularity) {}
  ~AcceleratorDriver() override {
    for (const Accelerator::Event event : idle_events_) accelerator_->destroy_event(event);
  }

  DriverTraits traits() const override {
    DriverTraits traits = accelerator_->traits();
    traits.smallest_page_size = std::max(granularity_, sys::page_size());
    traits.page_size = std::max(granularity_, traits.page_size);
    return traits;
  }
  Status capacity(std::size_t& free_bytes, std::size_t& total_bytes) override {
    return accelerator_->capacity(free_bytes, total_bytes);
  }
  Status reserve(const MemoryPlan& plan) override { return backend_.open(plan); }
  Backend& memory() override { return backend_; }
  std::string describe(Status status) override {
    return status.failure == Failure::kDriver ? accelerator_->describe(status)
                                              : std::generic_category().message(status.error);
  }
  bool is_out_of_memory(Status status) override {
    return status.failure == Failure::kDriver && accelerator_->is_out_of_memory(status);
  }
  Status admit_peer(int index) override { return backend_.admit_peer(index); }

  Status allocate_host(std::size_t size, std::byte*& memory) override {
    return transfers_.allocate_host(size, memory);
  }
  void free_host(std::byte* memory, std::size_t) override { transfers_.free_host(memory); }

  Status create_stream(NativeStream& stream) override {
    Accelerator::Stream created = nullptr;
    EBBTIDE_TRY(accelerator_->create_stream(created));
    stream = address_of(created);
    return {};
  }
  void destroy_stream(NativeStream stream) override {
    accelerator_->destroy_stream(bytes_at(stream));
  }
  Status copy(NativeStream stream, Address to, Address from, std::size_t size,
              CopyKind kind) override {
    return accelerator_->copy(kind, to, from, size, bytes_at(stream));
  }
  Status order_after(NativeStream stream, NativeEvent event) override {
    return accelerator_->order_after(bytes_at(stream), bytes_at(event));
  }

  Status record(NativeStream stream, NativeEvent& event) override {
    Accelerator::Event taken = nullptr;
    EBBTIDE_TRY(take_event(taken));
    event = address_of(taken);
    const Status recorded = accelerator_->record(taken, bytes_at(stream));
    if (!recorded.ok()) recycle(event);
    return recorded;
  }
  Status query(NativeEvent event, bool& complete) override {
    return accelerator_->query(bytes_at(event), complete);
  }
  Status wait(NativeEvent event) override { return accelerator_->wait_for_event(bytes_at(event)); }
  void recycle(NativeEvent event) override {
    const Locked locked(events_lock_);
    idle_events_.push_back(bytes_at(event));
  }
  Status wait_for_all_streams() override { return accelerator_->wait_for_device(); }

 private:
  Status take_event(Accelerator::Event& event) {
    const Locked locked(events_lock_);
    if (idle_events_.empty()) return accelerator_->create_event(event);
    event = idle_events_.back();
    idle_events_.pop_back();
    return {};
  }

  std::unique_ptr<Accelerator> accelerator_;
  std::size_t granularity_;
  Transfers transfers_{*accelerator_};
  AcceleratorBackend backend_{*accelerator_, transfers_};
  Mutex events_lock_;
  std::vector<Accelerator::Event> idle_events_;
};

}  // namespace

std::unique_ptr<Driver> make_driver(std::unique_ptr<Accelerator> accelerator, std::string& why) {
  if (accelerator == nullptr) return nullptr;
  std::size_t granularity = 0;
  if (const Status asked = accelerator->granularity(granularity); !asked.ok()) {
    why = accelerator->describe(asked);
    return nullptr;
  }
  if (!std::has_single_bit(granularity)) {
    why = "its memory comes in units of " + std::to_string(granularity) +
          " bytes, which is not a power of two";
    return nullptr;
  }
  return std::make_unique<AcceleratorDriver>(std::move(accelerator), granularity);
}

}  // namespace ebbtide
