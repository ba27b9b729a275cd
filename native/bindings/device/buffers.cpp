// Buffers and their pins.
#include "bindings/device/core.hpp"

namespace ebbtide::bindings {
namespace {

using namespace nb::literals;

struct Handle {
  Handle(nb::handle engine, std::size_t size, nb::handle stream, nb::handle name, nb::handle tag,
         bool persistent)
      : core(*nb::inst_ptr<Core>(engine)),
        engine(nb::borrow(engine)),
        stream(nb::borrow(stream)),
        name(nb::borrow(name)),
        tag(nb::borrow(tag)),
        size(size),
        persistent(persistent) {}

  // Raises unless it has memory.
  const std::shared_ptr<Lease>& live() const {
    core.open();
    if (lease == nullptr) core.ask("not_allocated", name, size);
    if (lease->tenancy == nullptr) core.refused(Refusal::kClosed);
    return lease;
  }

  Request request(StreamId on) const {
    return {
        .size = size, .region = persistent ? Region::kPersistent : Region::kCommon, .stream = on};
  }

  void take(std::shared_ptr<Tenancy> tenancy, Origin origin, const Block& block) {
    auto taken = std::make_shared<Lease>(std::move(tenancy), origin, block, size);
    taken->name = name;
    taken->tag = tag;
    if (lease != nullptr) core.ask("already_allocated", name, size);
    lease = std::move(taken);
  }

  Core& core;
  nb::object engine, stream, name, tag;
  std::size_t size;
  bool persistent;
  bool read_only = false;
  std::shared_ptr<Lease> lease;
};

void allocate(Handle& handle, StreamId stream) {
  std::shared_ptr<Tenancy> tenancy = handle.core.open();
  if (handle.lease != nullptr) handle.core.ask("already_allocated", handle.name, handle.size);
  Block block;
  handle.core.insist([&] { return tenancy->device->allocate(handle.request(stream), block); },
                     handle.size);
  handle.take(std::move(tenancy), Origin::kAllocated, block);
  handle.read_only = false;
}

// The fast path: a new instance of `type`, allocated. None if the arguments need checking first.
nb::object allocate_new(nb::handle type, nb::handle engine, nb::handle size, nb::handle stream,
                        StreamId number, nb::handle name, nb::handle tag, nb::handle persistent) {
  int overflow = 0;
  const long bytes =
      PyLong_CheckExact(size.ptr()) ? PyLong_AsLongAndOverflow(size.ptr(), &overflow) : -1;
  if (bytes < 0 || !PyUnicode_Check(name.ptr()) || !PyUnicode_Check(tag.ptr()) ||
      !PyBool_Check(persistent.ptr())) {
    return nb::none();
  }
  nb::object buffer = nb::inst_alloc(type);
  auto* handle = new (nb::inst_ptr<Handle>(buffer))
      Handle(engine, bytes, stream, name, tag, persistent.is(Py_True));
  nb::inst_mark_ready(buffer);
  allocate(*handle, number);
  return buffer;
}

void allocate_group(const nb::list& buffers, StreamId stream, std::size_t alignment) {
  std::vector<Handle*> handles;
  std::vector<Request> requests;
  std::size_t size = 0;
  for (const nb::handle buffer : buffers) {
    handles.push_back(&nb::cast<Handle&>(buffer));
    requests.push_back(handles.back()->request(stream));
    size += std::min(requests.back().size, SIZE_MAX - size);
  }
  requests.front().alignment = alignment;
  const Core& core = handles.front()->core;
  const auto tenancy = core.open();
  std::vector<Block> blocks(requests.size());
  core.insist([&] { return tenancy->device->allocate_group(requests, blocks); }, size);
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    handles[index]->take(tenancy, Origin::kAllocated, blocks[index]);
  }
}

void attach(Handle& handle, Address start, nb::object memory, bool read_only, bool adopted) {
  const auto tenancy = handle.core.open();
  Block block{.range = {start, handle.size}};
  if (adopted) {
    handle.core.insist([&] { return tenancy->device->adopt(bytes_at(start), handle.size, block); },
                       handle.size);
  }
  handle.take(tenancy, adopted ? Origin::kAdopted : Origin::kBorrowed, block);
  handle.lease->memory = std::move(memory);
  handle.read_only = read_only;
}

// False, with nothing done, for a buffer with a home unless the caller says that it is `settled`.
bool free_buffer(Handle& handle, bool settled) {
  if (handle.lease != nullptr && handle.lease->tenancy == nullptr) {  // freed by close()
    handle.lease.reset();
    return true;
  }
  if (handle.lease == nullptr || handle.lease->tenancy->device->is_forked()) handle.live();
  if (handle.lease->home.is_valid() && !settled) return false;
  const std::shared_ptr<Lease> last = std::move(handle.lease);
  return true;
}

void hold_until(const Handle& handle, StreamId stream, std::uint64_t ticket) {
  const std::shared_ptr<Lease>& lease = handle.live();
  if (lease->origin == Origin::kAllocated) {
    handle.core.require(lease->tenancy->device->record_use(lease->block.start, {stream, ticket}));
  } else {
    handle.core.open()->keep(std::make_shared<Use>(lease), {stream, ticket});
  }
}

// `pieces` are empty buffers with their offsets. False if the buffer is in use.
bool free_except(Handle& handle, const nb::list& pieces) {
  std::vector<std::pair<Handle*, std::size_t>> parts;
  for (const nb::handle piece : pieces) {
    parts.emplace_back(&nb::cast<Handle&>(piece[0]), nb::cast<std::size_t>(piece[1]));
  }
  const std::shared_ptr<Lease> whole = handle.live();
  if (whole->users != 0) return false;
  const auto tenancy = whole->tenancy;
  const std::size_t padding = tenancy->device->padding();
  std::vector<Range> keep;
  for (const auto& [part, offset] : parts) {
    const Address start = whole->block.start + offset;
    if (!keep.empty()) keep.back().size = std::min(keep.back().size, start - keep.back().start);
    keep.push_back(whole->block.overlap({start, part->size + padding}));
  }
  handle.core.require(tenancy->device->free_except(whole->block.start, keep));
  whole->forget();
  handle.lease.reset();
  for (std::size_t index = 0; index < parts.size(); ++index) {
    Handle& part = *parts[index].first;
    part.take(tenancy, Origin::kAllocated, {.range = keep[index], .stream = whole->stream});
    part.lease->serial = whole->serial;
  }
  return true;
}

// Makes a call that may take long on a buffer's bytes, unless they are borrowed.
template <class Call>
Outcome with_range(const Handle& handle, Call call) {
  const Use use(handle.live());
  if (use->origin == Origin::kBorrowed) return {};
  return without_gil(
      [&] { return call(*use->tenancy->device, Range{use->block.start, use->size}); });
}

template <Outcome (Device::*kCall)(Range)>
bool move_pages(const Handle& handle) {
  const Outcome outcome =
      with_range(handle, [](Device& device, Range range) { return (device.*kCall)(range); });
  if (outcome.refusal == Refusal::kInvalid) return false;
  handle.core.require(outcome);
  return true;
}

nb::list as_list(const std::vector<StreamPoint>& points) {
  nb::list list;
  for (const StreamPoint point : points) list.append(nb::make_tuple(point.stream, point.ticket));
  return list;
}

// The offset of each page that is pinned, and whether it is dirty.
nb::list pinned_pages(const Handle& handle) {
  const std::shared_ptr<Lease> lease = handle.live();
  const std::shared_ptr<Device> device = lease->tenancy->device;
  nb::list pages;
  if (lease->users == 0) return pages;
  for (std::size_t offset = 0; offset < lease->size; offset += device->page_size()) {
    const auto dirty = device->residency().is_dirty_if_pinned(lease->block.start + offset);
    if (dirty) pages.append(nb::make_tuple(offset, *dirty));
  }
  return pages;
}

nb::object count_references(const Handle& handle, std::uint8_t change, std::uint32_t count) {
  const Lease& lease = *handle.live();
  const Outcome outcome = lease.tenancy->device->change_references(
      lease.block.start, static_cast<CountChange>(change), count);
  if (outcome.refusal == Refusal::kInvalid) return nb::none();
  handle.core.require(outcome);
  return nb::int_(count);
}

// `parts` are (buffer, offset, size, write).
Pin* pin(const Core& core, const nb::list& parts, nb::handle stream, StreamId number) {
  auto pin = std::make_unique<Pin>(core.open(), number);
  for (const nb::handle part : parts) {
    const nb::object buffer = part[0];
    const Range range{nb::cast<std::size_t>(part[1]), nb::cast<std::size_t>(part[2])};
    const Access access = nb::cast<bool>(part[3]) ? Access::kWrite : Access::kRead;
    const Handle& handle = nb::cast<Handle&>(buffer);
    if (access == Access::kWrite && handle.read_only) core.ask("read_only", handle.name);
    const std::shared_ptr<Lease>& lease = handle.live();
    const std::size_t padding = lease->tenancy->device->padding();
    pin->add(lease, lease->block.overlap({lease->block.start + range.start, range.size + padding}),
             access);
  }
  if (const std::vector<StreamPoint> points = pin->hazards(); !points.empty()) {
    core.ask("avoid", as_list(points), stream);
  }
  for (Outcome outcome = pin->acquire(); !outcome.ok(); outcome = pin->acquire()) {
    core.refused(outcome, pin->bytes());
  }
  return pin.release();
}

}  // namespace

void bind_buffers(nb::module_& module) {
  nb::class_<Handle>(module, "Handle")
      .def(nb::init<nb::handle, std::size_t, nb::handle, nb::handle, nb::handle, bool>(),
           "engine"_a, "size"_a, "stream"_a.none(), "name"_a, "tag"_a, "persistent"_a)
      .def_ro("_engine", &Handle::engine)
      .def_ro("_size", &Handle::size)
      .def_ro("_name", &Handle::name)
      .def_ro("_tag", &Handle::tag)
      .def_ro("_persistent", &Handle::persistent)
      .def_ro("_read_only", &Handle::read_only)
      .def_ro("_stream", &Handle::stream)
      .def_prop_rw(
          "_home",
          [](const Handle& self) {
            return self.lease && self.lease->home.is_valid() ? self.lease->home : nb::none();
          },
          [](const Handle& self, nb::object home) { self.live()->home = std::move(home); })
      .def("_pinned_pages", pinned_pages)
      .def("_report_unpins",
           [](const Handle& self, bool report) { self.live()->reports_unpins = report; })
      .def("_set_dirty",
           [](const Handle& self, std::size_t offset, bool dirty) {
             self.core.require(with_range(self, [&](Device& device, Range range) {
               return device.set_dirty(range.start + offset, dirty);
             }));
           })
      .def(
          "_has_memory",
          [](const Handle& self) { return self.lease && self.lease->tenancy && self.core.tenancy; })
      .def("_is_pinned", [](const Handle& self) { return self.live()->users != 0; })
      .def("_address", [](const Handle& self) { return self.live()->block.start; })
      .def("_origin", [](const Handle& self) { return static_cast<int>(self.live()->origin); })
      .def("_allocate", allocate)
      .def("_attach", attach, "start"_a, "memory"_a.none(), "read_only"_a, "adopted"_a)
      .def("_free", free_buffer)
      .def("_free_except", free_except)
      .def("_hold_until", hold_until)
      .def("_count_references", count_references)
      .def("_prefetch", move_pages<&Device::prefetch>)
      .def("_offload", move_pages<&Device::offload>)
      .def("_write_back", move_pages<&Device::write_back>)
      .def("_zero",
           [](const Handle& self, std::size_t offset, std::size_t size) {
             self.core.require(with_range(self, [&](Device& device, Range range) {
               return device.zero({range.start + offset, size});
             }));
           })
      .def("_resident_bytes",
           [](const Handle& self) {
             std::size_t bytes = self.size;
             self.core.require(with_range(self, [&](Device& device, Range range) {
               return device.resident_bytes(range, bytes);
             }));
             return bytes;
           })
      .def("_pending", [](const Handle& self) {
        const Lease& lease = *self.live();
        return as_list(lease.tenancy->device->pins_on(lease.block, UINT64_MAX));
      });

  nb::class_<Pin>(module, "Pin").def("address", &Pin::address).def("release", &Pin::release);

  module.def("allocate", allocate_new, "type"_a, "engine"_a, "size"_a.none(), "stream"_a.none(),
             "number"_a, "name"_a.none(), "tag"_a.none(), "persistent"_a.none());
  module.def("allocate_group", allocate_group);
  module.def("pin", pin, "engine"_a, "parts"_a, "stream"_a.none(), "number"_a,
             nb::rv_policy::take_ownership);
}

}  // namespace ebbtide::bindings
