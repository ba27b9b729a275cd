// The real engine, run on a trace's events over memory that does not exist.
#include <unordered_map>

#include "backend/counting_backend.hpp"
#include "bindings/core/bindings.hpp"
#include "bindings/core/journal.hpp"
#include "residency/residency.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ebbtide::bindings {
namespace {

// Events come from a file, so one that makes no sense is skipped.
class Simulation {
 public:
  Simulation(Range space, std::size_t page_size, std::size_t frames) : backend_(space, page_size) {
    JobSettings settings;
    settings.page_size = static_cast<std::int64_t>(page_size);
    settings.max_budget = kNoLimit;
    require(ledger_.create(settings));
    set_frames(frames);
    // The host cache stands in for the disk. Its addresses are never touched either.
    require(residency_.open(
        {.serves_faults = true, .floor = kFloorFrames, .host_cache = {space.end(), space.size}}));
    require(residency_.start_prediction(nullptr, false));
  }

  void set_frames(std::size_t frames) {
    ledger_.set_budget(static_cast<std::int64_t>(frames * backend_.page_size()), 0);
  }
  void run(std::span<const Event> events) {
    for (const Event& event : events) {
      const Range range{event.address, event.size};
      const Range space = backend_.space();
      if (space.contains(range.start) && range.size <= space.end() - range.start) {
        apply(event.kind(), range);
        residency_.do_background_work();
      }
    }
  }

  Journal& journal() { return residency_.prediction().journal(); }
  const CountingBackend& backend() const { return backend_; }

 private:
  static constexpr std::int64_t kNoLimit = std::int64_t{1} << 60;

  void apply(EventKind kind, Range range) {
    Occupancy& occupancy = residency_.occupancy();
    const auto block = blocks_.find(range.start);
    bool served = false;
    switch (kind) {
      case EventKind::kAllocate:
        if (block != blocks_.end()) apply(EventKind::kFree, range);
        blocks_[range.start] = range.size;
        occupancy.occupy(range);
        residency_.prediction().allocated(range);
        break;
      case EventKind::kResize:
        if (block == blocks_.end()) break;
        occupancy.occupy(Range::between(range.start + block->second, range.end()));
        occupancy.release(Range::between(range.end(), range.start + block->second));
        block->second = range.size;
        break;
      case EventKind::kFree:
        if (block == blocks_.end()) break;
        residency_.prediction().freed({range.start, block->second});
        occupancy.release({range.start, block->second});
        blocks_.erase(block);
        break;
      case EventKind::kRead:
      case EventKind::kWrite:
      case EventKind::kFirstWrite: {
        FaultingThread thread{};
        const Access access = kind == EventKind::kRead ? Access::kRead : Access::kWrite;
        require(residency_.fault(range.start, access, thread, served));
        break;
      }
      case EventKind::kZero: require(residency_.zero(range)); break;
      case EventKind::kDiscard: require(residency_.discard(range)); break;
      case EventKind::kMapFile:
        require(residency_.discard(range));
        require(residency_.adopt_mapping(range, [] { return Status{}; }));
        break;
      default: break;
    }
  }

  Ledger ledger_;
  CountingBackend backend_;
  Residency residency_{backend_, ledger_};
  std::unordered_map<Address, std::size_t> blocks_;
};

}  // namespace

void bind_simulation(nb::module_& module) {
  module.attr("FLOOR_FRAMES") = kFloorFrames;
  nb::class_<Simulation> simulation(module, "Simulation");
  simulation
      .def(
          "__init__",
          [](Simulation* self, Address start, std::size_t size, std::size_t page_size,
             std::size_t frames) { new (self) Simulation({start, size}, page_size, frames); },
          "start"_a, "size"_a, "page_size"_a, "frames"_a)
      .def("set_frames", &Simulation::set_frames)
      .def("run",
           [](Simulation& self, const nb::bytes& events) { self.run(items_of<Event>(events)); })
      .def_prop_ro("read_bytes", [](Simulation& self) { return self.backend().read_bytes(); })
      .def_prop_ro("written_bytes",
                   [](Simulation& self) { return self.backend().written_bytes(); });
  def_planner_side(simulation, [](Simulation& self) -> Journal& { return self.journal(); });
}

}  // namespace ebbtide::bindings
