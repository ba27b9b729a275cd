// The module, and a device as a whole: opening, totals and streams.
#include "bindings/device/core.hpp"

#include <nanobind/ndarray.h>

#include "backend/host/host_driver.hpp"
#include "bindings/core/journal.hpp"

namespace ebbtide::bindings {
namespace {

using namespace nb::literals;

const char* name_of(Outcome outcome) {
  switch (outcome.refusal) {
    case Refusal::kClosed: return "closed";
    case Refusal::kForked: return "forked";
    case Refusal::kOverBudget: return "over budget";
    case Refusal::kOverCapacity: return "over capacity";
    case Refusal::kNoAddresses: return "no addresses";
    case Refusal::kWouldWait: return "would wait";
    case Refusal::kFailed: break;
    default: return "invalid";
  }
  switch (outcome.status.failure) {
    case Failure::kSpillLimit: return "over capacity";
    case Failure::kSpillWrite: return "spill write";
    case Failure::kSpillRead: return "spill read";
    case Failure::kChecksum: return "checksum";
    case Failure::kLedger: return "descriptor";
    default: return "driver";
  }
}

// Returns whether the device was found, and the reason or a warning.
nb::tuple connect(nb::handle_t<Core> self, const char* kind, int index) {
  Core& core = nb::cast<Core&>(self);
  core.self = self;
  std::string why;
  std::unique_ptr<Driver> driver = open_driver(kind, index, why);
  if (driver != nullptr) core.owner = std::make_shared<DeviceOwner>(std::move(driver));
  return nb::make_tuple(core.owner != nullptr, why.c_str());
}

nb::tuple traits(const Core& core) {
  const auto owner = core.require_open();
  const DriverTraits traits = owner->device->driver().traits();
  std::size_t free = 0, total = 0;
  core.require(owner->device->driver().capacity(free, total));
  return nb::make_tuple(traits.page_size, traits.smallest_page_size, traits.alignment,
                        traits.padding, traits.host_addressable, traits.dlpack_device_type, free,
                        total);
}

void open(const Core& core, std::size_t budget, std::size_t page_size, std::size_t host_cache,
          std::size_t spill_bytes, const char* spill_path, bool direct_io_is_buffered,
          std::size_t growth_unit, std::size_t persistent_growth_unit, int numa_node, bool strict) {
  core.require(core.require_open()->device->open({budget, page_size, host_cache, spill_bytes,
                                                  spill_path, direct_io_is_buffered, growth_unit,
                                                  persistent_growth_unit, numa_node, strict}));
}

void close(Core& core) {
  const std::shared_ptr<DeviceOwner> owner = core.owner;
  if (owner == nullptr) return;
  without_gil([&] { return owner->device->close(), true; });
  const Outcome outcome = owner->end_leases();
  if (outcome.ok()) core.owner.reset();
  core.require(outcome);
}

nb::dict stats(const Core& core) {
  const auto owner = core.require_open();
  owner->drop_finished();
  DeviceStats stats{};
  core.require(owner->device->stats(stats));
  const std::size_t idle = std::min(stats.pool.idle_bytes, stats.residency.spare_bytes);
  const std::pair<const char*, std::size_t> fields[] = {
      {"budget_bytes", owner->device->budget()},
      {"total_bytes", stats.pool.total_bytes},
      {"used_bytes", stats.pool.used_bytes},
      {"held_bytes", stats.pool.held_bytes},
      {"idle_bytes", idle},
      {"released_bytes", stats.pool.idle_bytes - idle},
      {"resident_bytes", stats.residency.frame_bytes},
      {"pinned_bytes", stats.residency.pinned_bytes},
      {"cached_bytes", stats.residency.cached_bytes},
      {"spilled_bytes", stats.spilled_bytes},
      {"peak_used_bytes", stats.pool.peak_busy_bytes},
      {"peak_total_bytes", stats.pool.peak_total_bytes},
      {"peak_resident_bytes", stats.peak_frame_bytes},
      {"spill_read_bytes", stats.spill_read_bytes},
      {"spill_written_bytes", stats.spill_written_bytes},
      {"blocks", stats.pool.live_blocks},
      {"slabs", stats.pool.slabs}};
  nb::dict result;
  for (const auto& [name, value] : fields) result[name] = value;
  return result;
}

nb::list leases(const Core& core) {
  struct Entry {
    nb::object name, tag;
    std::size_t size, pinned_bytes;
  };
  // Making Python objects can collect buffers, so the list is copied first.
  std::vector<Entry> entries;
  for (const Lease* lease = core.require_open()->newest; lease != nullptr; lease = lease->older) {
    if (lease->origin == Origin::kBorrowed) continue;
    entries.push_back(
        {lease->name, lease->tag, lease->size, std::min(lease->pinned_bytes, lease->size)});
  }
  nb::list result;
  for (const Entry& entry : entries) {
    result.append(nb::make_tuple(entry.name, entry.tag, entry.size, entry.pinned_bytes));
  }
  return result;
}

nb::capsule share(const Core& core) {
  using Shared = std::shared_ptr<Device>;
  return {new Shared(core.require_open()->device), "ebbtide.Device", [](void* pointer) noexcept {
            auto* shared = static_cast<Shared*>(pointer);
            if (!(*shared)->is_forked()) delete shared;
          }};
}

// Makes a call that may take long, without the GIL.
template <class Call>
void call_device(const Core& core, Call call) {
  const auto owner = core.require_open();
  const Outcome outcome = without_gil([&] { return call(*owner->device); });
  owner->drop_finished();
  core.require(outcome);
}

// A closed device has finished all its work.
bool reached(const Core& core, StreamId stream, std::uint64_t ticket, bool wait_a_while) {
  if (core.owner == nullptr) return true;
  bool complete = false;
  call_device(core, [&](Device& device) -> Outcome {
    if (!wait_a_while) return device.query({stream, ticket}, complete);
    const Outcome outcome = device.wait({stream, ticket}, WaitMode::kTry);
    complete = outcome.ok();
    return outcome.refusal == Refusal::kWouldWait ? Outcome{} : outcome;
  });
  return complete;
}

void bind_streams(nb::class_<Core>& type) {
  type.def("create_stream",
           [](const Core& core) {
             StreamId stream = 0;
             NativeStream handle = 0;
             core.require(core.require_open()->device->create_stream(stream));
             core.require(core.require_open()->device->handle_of(stream, handle));
             return nb::make_tuple(stream, handle);
           })
      .def("import_stream",
           [](const Core& core, NativeStream handle) {
             StreamId stream = 0;
             core.require(core.require_open()->device->import_stream(handle, stream));
             return stream;
           })
      .def("import_queue",
           [](const Core& core, HostQueue& queue) {
             StreamId stream = 0;
             core.require(core.require_open()->device->import_queue(queue, stream));
             return stream;
           })
      .def("close_stream",
           [](const Core& core, StreamId stream) {
             call_device(core, [&](Device& device) { return device.close_stream(stream); });
           })
      .def("record",
           [](const Core& core, StreamId stream) {
             StreamPoint point;
             core.require(core.require_open()->device->record(stream, point));
             return point.ticket;
           })
      .def("reached", reached)
      .def("oldest_pin",
           [](const Core& core) -> nb::object {
             const std::optional<StreamPoint> point = core.require_open()->device->oldest_pin();
             if (!point) return nb::none();
             return nb::make_tuple(point->stream, point->ticket);
           })
      .def("order_after",
           [](const Core& core, StreamId waiter, StreamId stream, std::uint64_t ticket) {
             call_device(core, [&](Device& device) {
               return device.order_after(waiter, {stream, ticket});
             });
           })
      .def("note_order",
           [](const Core& core, StreamId waiter, StreamId stream, std::uint64_t ticket) {
             core.require(core.require_open()->device->note_order(waiter, {stream, ticket}));
           })
      .def("copy",
           [](const Core& core, StreamId stream, Address to, Address from, std::size_t size,
              std::uint8_t kind) {
             call_device(core, [&](Device& device) {
               return device.copy(stream, to, from, size, static_cast<CopyKind>(kind));
             });
           })
      .def("keep",
           [](const Core& core, nb::object object, StreamId stream, std::uint64_t ticket) {
             core.require_open()->keep_alive(std::make_shared<nb::object>(std::move(object)),
                                             {stream, ticket});
           })
      .def("drop_finished", [](const Core& core) { core.require_open()->drop_finished(); })
      .def("synchronize", [](const Core& core) {
        call_device(core, [](Device& device) { return device.synchronize(); });
      });
}

template <Outcome (Device::*kMove)(Range)>
void move_range(const Core& core, Address start, std::size_t size) {
  call_device(core, [&](Device& device) { return (device.*kMove)({start, size}); });
}

void bind_plans(nb::class_<Core>& type) {
  def_planner_side(type, [](const Core& core) -> Journal& {
    Journal* journal = nullptr;
    core.require(core.require_open()->device->journal(journal));
    return *journal;
  });
  type.def("learn", [](const Core& core) { core.require(core.require_open()->device->learn()); })
      .def("ticks", [](const Core& core) { return core.require_open()->device->ticks(); })
      .def("evict_soon", &move_range<&Device::evict_soon>)
      .def("save_soon", &move_range<&Device::save_soon>)
      .def("load_soon", &move_range<&Device::load_soon>)
      .def("resident_bytes",
           [](const Core& core, Address start, std::size_t size) {
             return core.require_open()->device->residency().resident_bytes({start, size});
           })
      .def("tick", [](const Core& core, Address start, std::size_t size) {
        core.require(core.require_open()->device->tick({start, size}));
      });
}

}  // namespace

std::shared_ptr<DeviceOwner> Core::require_open() const {
  if (owner == nullptr) handle_refusal(Refusal::kClosed);
  if (owner->device->is_forked()) handle_refusal(Refusal::kForked);
  return owner;
}

void Core::handle_refusal(Outcome outcome, std::size_t request) const {
  std::string_view name = name_of(outcome);
  std::string detail;
  if (name == "driver" && owner != nullptr) {
    Driver& driver = owner->device->driver();
    detail = driver.describe(outcome.status);
    if (driver.is_out_of_memory(outcome.status)) name = "driver full";
  }
  call_python("refused", name.data(), outcome.status.error, detail.c_str(), request);
}

void bind_core(nb::module_& module) {
  nb::class_<Core> type(module, "Core");
  type.def(nb::init<>())
      .def("connect", connect)
      .def("traits", traits)
      .def("open", open, nb::kw_only(), "budget"_a, "page_size"_a, "host_cache"_a, "spill_bytes"_a,
           "spill_path"_a, "direct_io_is_buffered"_a, "growth_unit"_a, "persistent_growth_unit"_a,
           "numa_node"_a, "strict"_a)
      .def("shut", close)
      .def("require_open", [](const Core& core) { core.require_open(); })
      .def("budget", [](const Core& core) { return core.require_open()->device->budget(); })
      .def("capacity", [](const Core& core) { return core.require_open()->device->capacity(); })
      .def("set_budget",
           [](const Core& core, std::size_t bytes) {
             call_device(core, [&](Device& device) { return device.set_budget(bytes); });
           })
      .def("totals", stats)
      .def("leases", leases)
      .def("reset_peaks",
           [](const Core& core) { core.require(core.require_open()->device->reset_peaks()); })
      .def("check", [](const Core& core) { return core.require_open()->device->check(); })
      .def("trim",
           [](const Core& core) {
             std::size_t released = 0;
             call_device(core, [&](Device& device) { return device.trim(released); });
             return released;
           })
      .def("zero_idle",
           [](const Core& core) {
             call_device(core, [](Device& device) { return device.zero_idle(); });
           })
      .def("available_bytes",
           [](const Core& core) {
             std::size_t bytes = 0;
             core.require(core.require_open()->device->available_bytes(bytes));
             return bytes;
           })
      .def("contains",
           [](const Core& core, Address address) {
             return core.require_open()->device->space().contains(address);
           })
      .def("share", share);
  bind_streams(type);
  bind_plans(type);

  nb::class_<HostQueue>(module, "HostQueue")
      .def(nb::init<>())
      .def_prop_ro("added", &HostQueue::added)
      // Both steps are in one call, so that no KeyboardInterrupt can come between them.
      .def("add",
           [](HostQueue& queue, nb::handle put, nb::handle task) {
             put(task);
             queue.add_task();
           })
      .def("finish", &HostQueue::finish_task);

  module.def("dlpack", [](nb::handle owner, Address start, std::size_t size, int type, int index) {
    return nb::ndarray<>(bytes_at(start), {size}, owner, {}, nb::dtype<std::uint8_t>(), type,
                         index);
  });
}

}  // namespace ebbtide::bindings

NB_MODULE(_device, module) {
  // Buffers in globals and in daemon threads outlive the interpreter, which is not a leak.
  nanobind::set_leak_warnings(false);
  ebbtide::bindings::bind_core(module);
  ebbtide::bindings::bind_buffers(module);
  ebbtide::bindings::bind_staging(module);
  ebbtide::bindings::bind_numpy_pool(module);
}
