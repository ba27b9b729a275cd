// Chooses a driver by name. Only this file knows both the host's and the accelerators' drivers.
#include "backend/accelerator/accelerator_driver.hpp"
#include "backend/accelerator/gmem_backend.hpp"
#include "backend/host/host_driver.hpp"

namespace ebbtide {
namespace {

// This driver has the host's streams and copies, over memory that is shared with an NPU.
class GmemDriver final : public HostDriver {
 public:
  std::string probe() { return backend_.probe(); }

  DriverTraits traits() const override {
    DriverTraits traits = HostDriver::traits();
    traits.smallest_page_size = GmemBackend::kGranularity;
    traits.alignment = 512;
    traits.padding = 32;
    return traits;
  }
  Status reserve(const MemoryPlan& plan) override { return backend_.open(plan); }
  Backend& memory() override { return backend_; }
  std::string describe(Status status) override {
    return status.failure == Failure::kDriver ? backend_.library().describe(status)
                                              : HostDriver::describe(status);
  }

 private:
  GmemBackend backend_;
};

std::unique_ptr<Driver> open_gmem(std::string& why) {
  auto driver = std::make_unique<GmemDriver>();
  why = driver->probe();
  if (why.empty()) return driver;
  why += "; using ordinary host memory instead, which an NPU cannot reach";
  return std::make_unique<HostDriver>();
}

}  // namespace

std::unique_ptr<Driver> open_driver(std::string_view kind, int index, std::string& why) {
  if (kind == "host" && index == 0) return std::make_unique<HostDriver>();
  if (kind == "gmem" && index == 0) return open_gmem(why);
  if (kind == "cuda" && index >= 0) return make_driver(connect_cuda(index, why), why);
  if (kind == "ascend" && index >= 0) return make_driver(connect_ascend(index, why), why);
  why = "there is no such device; the kinds are host, cuda:N, ascend:N and gmem";
  return nullptr;
}

}  // namespace ebbtide
