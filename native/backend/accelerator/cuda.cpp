// NVIDIA GPUs. This works in the device's primary context, which the frameworks use too.
#include "backend/accelerator/accelerator.hpp"
#include "backend/accelerator/cuda_abi.hpp"

namespace ebbtide {
namespace {

class Cuda final : public Accelerator {
 public:
  ~Cuda() override {
    if (context_ != nullptr) static_cast<void>(api_.release_context(device_));
  }

  // Returns an empty string, or else why the device cannot be used.
  std::string connect(int index) {
    if (!api_.library.problem().empty()) return api_.library.problem();
    int count = 0, supported = 0;
    Status status = api_.init(0);
    if (status.ok()) status = api_.count_devices(&count);
    if (!status.ok()) return describe(status);
    if (index >= count) return "libcuda.so.1 finds " + std::to_string(count) + " device(s)";
    status = api_.get_device(&device_, index);
    if (status.ok()) status = api_.get_attribute(&supported, cuda::kSupportsVirtualMemory, device_);
    if (status.ok() && supported == 0) {
      return "libcuda.so.1 offers no virtual memory on this device";
    }
    if (status.ok()) status = api_.retain_context(&context_, device_);
    properties_.location.id = device_;
    return status.ok() ? "" : describe(status);
  }

  std::string describe(Status failed) const override {
    const char* name = nullptr;
    const bool named = api_.error_name(DriverLibrary::code_of(failed), &name).ok();
    return api_.library.describe(failed) + (named ? std::string(" (") + name + ")" : "");
  }
  bool is_out_of_memory(Status failed) const override {
    return DriverLibrary::code_of(failed) == cuda::kOutOfMemory;
  }
  DriverTraits traits() const override { return {.dlpack_device_type = 2}; }
  bool can_alias() const override { return true; }
  bool can_batch() const override { return true; }
  bool is_reachable_from(int peer) const override {
    int is_reachable = 0;
    return api_.can_reach(&is_reachable, peer, device_).ok() && is_reachable != 0;
  }

  Status granularity(std::size_t& bytes) override {
    return call(api_.granularity, &bytes, &properties_, cuda::kMinimumGranularity);
  }
  Status capacity(std::size_t& free_bytes, std::size_t& total_bytes) override {
    return call(api_.memory_info, &free_bytes, &total_bytes);
  }

  Status reserve(std::size_t size, Address& start) override {
    return call(api_.reserve, &start, size, 0, 0, 0);
  }
  void unreserve(Range range) override { call_unchecked(api_.unreserve, range.start, range.size); }
  Status create(std::size_t size, Physical& memory) override {
    return call(api_.create, &memory, size, &properties_, 0);
  }
  void release(Physical memory) override { call_unchecked(api_.release, memory); }
  Status map(Range range, Physical memory) override {
    return call(api_.map, range.start, range.size, 0, memory, 0);
  }
  // Enabling peer access for a context, as the frameworks do, does not cover mapped memory.
  Status grant_access(Range range, std::span<const int> peers) override {
    std::vector<cuda::Permission> permissions{{properties_.location}};
    for (const int peer : peers) permissions.push_back({{.id = peer}});
    return call(api_.permit, range.start, range.size, permissions.data(), permissions.size());
  }
  Status unmap(Range range) override { return call(api_.unmap, range.start, range.size); }

  Status allocate_host(std::size_t size, Address& start) override {
    void* pointer = nullptr;
    EBBTIDE_TRY(call(api_.allocate_host, &pointer, size, cuda::kPortableHostMemory));
    start = address_of(pointer);
    return {};
  }
  void free_host(Address start) override { call_unchecked(api_.free_host, bytes_at(start)); }

  Status copy(CopyKind kind, Address to, Address from, std::size_t size, Stream stream) override {
    switch (kind) {
      case CopyKind::kToDevice: return call(api_.upload, to, bytes_at(from), size, stream);
      case CopyKind::kToHost: return call(api_.download, bytes_at(to), from, size, stream);
      default: return call(api_.copy, to, from, size, stream);
    }
  }
  Status zero(Range range, Stream stream) override {
    return call(api_.fill, range.start, 0, range.size, stream);
  }

  Status create_stream(Stream& stream) override {
    return call(api_.create_stream, &stream, cuda::kNonBlockingStream);
  }
  void destroy_stream(Stream stream) override { call_unchecked(api_.destroy_stream, stream); }
  Status wait_for_stream(Stream stream) override { return call(api_.synchronize_stream, stream); }
  Status wait_for_device() override { return call(api_.synchronize_context); }
  Status order_after(Stream stream, Event event) override {
    return call(api_.wait_on_stream, stream, event, 0);
  }

  Status create_event(Event& event) override {
    return call(api_.create_event, &event, cuda::kUntimedEvent);
  }
  void destroy_event(Event event) override { call_unchecked(api_.destroy_event, event); }
  Status record(Event event, Stream stream) override {
    return call(api_.record_event, event, stream);
  }
  Status query(Event event, bool& complete) override {
    const Status status = call(api_.query_event, event);
    complete = status.ok();
    return DriverLibrary::code_of(status) == cuda::kNotReady ? Status{} : status;
  }
  Status wait_for_event(Event event) override { return call(api_.synchronize_event, event); }

 private:
  template <class Function, class... Arguments>
  Status call(const Function& function, Arguments... arguments) const {
    EBBTIDE_TRY(api_.push_context(context_));
    const Status status = function(arguments...);
    cuda::Handle ours = nullptr;
    static_cast<void>(api_.pop_context(&ours));
    return status;
  }
  template <class... Arguments>
  void call_unchecked(const Arguments&... arguments) const {
    static_cast<void>(call(arguments...));
  }

  cuda::Api api_;
  int device_ = 0;
  cuda::Handle context_ = nullptr;
  cuda::Properties properties_;
};

}  // namespace

std::unique_ptr<Accelerator> connect_cuda(int index, std::string& why) {
  auto accelerator = std::make_unique<Cuda>();
  why = accelerator->connect(index);
  return why.empty() ? std::move(accelerator) : nullptr;
}

}  // namespace ebbtide
