// Huawei Ascend NPUs. This works in the device's default context, which the frameworks use too. So
// it never resets the device or finalises the library.
#include "backend/accelerator/accelerator.hpp"
#include "backend/accelerator/ascend_abi.hpp"

namespace ebbtide {
namespace {

class Ascend final : public Accelerator {
 public:
  // Returns an empty string, or else why the device cannot be used.
  std::string connect(int index) {
    if (!api_.library.problem().empty()) return api_.library.problem();
    std::uint32_t count = 0;
    Status status = api_.init(nullptr);
    if (status.ok() || DriverLibrary::code_of(status) == ascend::kAlreadyInitialised) {
      status = api_.count_devices(&count);
    }
    if (!status.ok()) return describe(status);
    properties_.location.id = index;
    if (properties_.location.id >= count) {
      return "libascendcl.so finds " + std::to_string(count) + " device(s)";
    }
    const ascend::Handle previous = current_context();
    status = api_.set_device(index);
    if (status.ok()) status = api_.get_context(&context_);
    restore(previous);
    return status.ok() ? "" : describe(status);
  }

  std::string describe(Status failed) const override { return api_.library.describe(failed); }
  bool is_out_of_memory(Status failed) const override {
    const int code = DriverLibrary::code_of(failed);
    return code == ascend::kAllocationFailed || code == ascend::kDeviceOutOfMemory;
  }
  // Kernels may touch 32 bytes past a tensor.
  DriverTraits traits() const override { return {.padding = 32}; }
  bool can_alias() const override { return false; }
  bool can_batch() const override { return false; }
  bool is_reachable_from(int) const override { return false; }

  Status granularity(std::size_t& bytes) override {
    // Older releases cannot be asked. This is their documented size for huge pages.
    bytes = 2 * kMiB;
    if (!api_.granularity.exists()) return {};
    return call(api_.granularity, &properties_, ascend::kMinimumGranularity, &bytes);
  }
  Status capacity(std::size_t& free_bytes, std::size_t& total_bytes) override {
    return call(api_.memory_info, ascend::kHighBandwidthMemory, &free_bytes, &total_bytes);
  }

  Status reserve(std::size_t size, Address& start) override {
    return call_for_pointer(start, api_.reserve, size, 0, nullptr, ascend::kReserveForHugePages);
  }
  void unreserve(Range range) override { call_unchecked(api_.unreserve, bytes_at(range.start)); }
  Status create(std::size_t size, Physical& memory) override {
    return call_for_pointer(memory, api_.create, size, &properties_, 0);
  }
  void release(Physical memory) override { call_unchecked(api_.release, bytes_at(memory)); }
  Status map(Range range, Physical memory) override {
    return call(api_.map, bytes_at(range.start), range.size, 0, bytes_at(memory), 0);
  }
  Status unmap(Range range) override { return call(api_.unmap, bytes_at(range.start)); }
  Status grant_access(Range, std::span<const int>) override { return {}; }  // mapping grants it

  Status allocate_host(std::size_t size, Address& start) override {
    return call_for_pointer(start, api_.allocate_host, size);
  }
  void free_host(Address start) override { call_unchecked(api_.free_host, bytes_at(start)); }

  Status copy(CopyKind kind, Address to, Address from, std::size_t size, Stream stream) override {
    const int direction = kind == CopyKind::kToDevice ? ascend::kHostToDevice
                          : kind == CopyKind::kToHost ? ascend::kDeviceToHost
                                                      : ascend::kDeviceToDevice;
    return call(api_.copy, bytes_at(to), size, bytes_at(from), size, direction, stream);
  }
  Status zero(Range range, Stream stream) override {
    return call(api_.fill, bytes_at(range.start), range.size, 0, range.size, stream);
  }

  Status create_stream(Stream& stream) override { return call(api_.create_stream, &stream); }
  void destroy_stream(Stream stream) override { call_unchecked(api_.destroy_stream, stream); }
  Status wait_for_stream(Stream stream) override { return call(api_.synchronize_stream, stream); }
  Status wait_for_device() override { return call(api_.synchronize_device); }
  Status order_after(Stream stream, Event event) override {
    return call(api_.wait_on_stream, stream, event);
  }

  Status create_event(Event& event) override {
    return call(api_.create_event, &event, ascend::kEventStreamsCanWaitOn);
  }
  void destroy_event(Event event) override { call_unchecked(api_.destroy_event, event); }
  Status record(Event event, Stream stream) override {
    return call(api_.record_event, event, stream);
  }
  Status query(Event event, bool& complete) override {
    int state = 0;
    const Status status = call(api_.query_event, event, &state);
    complete = status.ok() && state == ascend::kEventComplete;
    return status;
  }
  Status wait_for_event(Event event) override { return call(api_.synchronize_event, event); }

 private:
  ascend::Handle current_context() const {
    ascend::Handle context = nullptr;
    return api_.get_context(&context).ok() ? context : nullptr;
  }
  // A thread that had no context keeps ours, because there is no call to clear it.
  void restore(ascend::Handle previous) const {
    if (previous != nullptr && previous != context_) static_cast<void>(api_.set_context(previous));
  }

  template <class Function, class... Arguments>
  Status call(const Function& function, Arguments... arguments) const {
    const ascend::Handle previous = current_context();
    if (previous != context_) EBBTIDE_TRY(api_.set_context(context_));
    const Status status = function(arguments...);
    restore(previous);
    return status;
  }
  // Calls a function whose first argument receives a pointer.
  template <class Function, class... Arguments>
  Status call_for_pointer(Address& result, const Function& function, Arguments... arguments) const {
    void* pointer = nullptr;
    const Status status = call(function, &pointer, arguments...);
    result = address_of(pointer);
    return status;
  }
  template <class... Arguments>
  void call_unchecked(const Arguments&... arguments) const {
    static_cast<void>(call(arguments...));
  }

  ascend::Api api_;
  ascend::Handle context_ = nullptr;
  ascend::Properties properties_;
};

}  // namespace

std::unique_ptr<Accelerator> connect_ascend(int index, std::string& why) {
  auto accelerator = std::make_unique<Ascend>();
  why = accelerator->connect(index);
  return why.empty() ? std::move(accelerator) : nullptr;
}

}  // namespace ebbtide
