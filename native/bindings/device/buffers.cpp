// Buffers and their pins.
#include "bindings/device/core.hpp"

namespace ebbtide::bindings {
namespace {

using namespace nb::literals;

struct BufferHandle {
  BufferHandle(nb::handle engine, std::size_t size, nb::handle stream, nb::handle name,
               nb::handle tag, bool persistent)
      : core(*nb::inst_ptr<Core>(engine)),
        engine(nb::borrow(engine)),
        stream(nb::borrow(stream)),
        name(nb::borrow(name)),
        tag(nb::borrow(tag)),
        size(size),
        persistent(persistent) {}
  BufferHandle(const BufferHandle&) = delete;
  BufferHandle& operator=(const BufferHandle&) = delete;
  ~BufferHandle() { give_up_lease(); }

  // Returns the lease. It raises if the buffer has no memory, or if its device is closed or forked.
  const std::shared_ptr<Lease>& require_lease() const {
    core.require_open();
    if (lease == nullptr) core.call_python("not_allocated", name, size);
    if (lease->owner == nullptr) core.handle_refusal(Refusal::kClosed);
    return lease;
  }

  Request request(StreamId on) const {
    return {
        .size = size, .region = persistent ? Region::kPersistent : Region::kCommon, .stream = on};
  }

  // `self` is this handle's Python object.
  void take_block(nb::handle self, std::shared_ptr<DeviceOwner> owner, Origin origin,
                  const Block& block) {
    auto taken = std::make_shared<Lease>(std::move(owner), origin, block, size);
    taken->name = name;
    taken->tag = tag;
    if (lease != nullptr) core.call_python("already_allocated", name, size);
    taken->buffer = self;
    lease = std::move(taken);
  }

  // The handle is emptied first, since ending the lease can run Python.
  void give_up_lease() {
    const std::shared_ptr<Lease> last = std::move(lease);
    if (last != nullptr) last->buffer = {};
  }

  Core& core;
  nb::object engine, stream, name, tag;
  nb::object last_move = nb::none();
  std::size_t size;
  bool persistent;
  bool read_only = false;
  std::shared_ptr<Lease> lease;
};

void allocate(nb::handle_t<BufferHandle> self, StreamId stream) {
  BufferHandle& handle = *nb::inst_ptr<BufferHandle>(self);
  std::shared_ptr<DeviceOwner> owner = handle.core.require_open();
  if (handle.lease != nullptr) {
    handle.core.call_python("already_allocated", handle.name, handle.size);
  }
  Block block;
  handle.core.retry_or_throw([&] { return owner->device->allocate(handle.request(stream), block); },
                             handle.size);
  handle.take_block(self, std::move(owner), Origin::kAllocated, block);
  handle.read_only = false;
}

// The fast path of allocating. It returns a new instance of `type` that has memory, or None if
// Python must check the arguments first.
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
  new (nb::inst_ptr<BufferHandle>(buffer))
      BufferHandle(engine, bytes, stream, name, tag, persistent.is(Py_True));
  nb::inst_mark_ready(buffer);
  allocate(nb::handle(buffer), number);
  return buffer;
}

void allocate_group(const nb::list& buffers, StreamId stream, std::size_t alignment) {
  std::vector<BufferHandle*> handles;
  std::vector<Request> requests;
  std::size_t size = 0;
  for (const nb::handle buffer : buffers) {
    handles.push_back(&nb::cast<BufferHandle&>(buffer));
    requests.push_back(handles.back()->request(stream));
    size += std::min(requests.back().size, SIZE_MAX - size);
  }
  requests.front().alignment = alignment;
  const Core& core = handles.front()->core;
  const auto owner = core.require_open();
  std::vector<Block> blocks(requests.size());
  core.retry_or_throw([&] { return owner->device->allocate_group(requests, blocks); }, size);
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    handles[index]->take_block(buffers[index], owner, Origin::kAllocated, blocks[index]);
  }
}

// Each of `members` is an empty buffer, and the address, the owner and the read-only flag of its
// memory.
void adopt_group(const nb::list& members) {
  std::vector<Range> memories;
  std::size_t size = 0;
  for (const nb::handle member : members) {
    memories.push_back({nb::cast<Address>(member[1]), nb::cast<BufferHandle&>(member[0]).size});
    size += memories.back().size;
  }
  const Core& core = nb::cast<BufferHandle&>(members[0][0]).core;
  const auto owner = core.require_open();
  std::vector<Block> blocks(memories.size());
  core.retry_or_throw([&] { return owner->device->adopt_group(memories, blocks); }, size);
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    const nb::object member = members[index];
    BufferHandle& handle = nb::cast<BufferHandle&>(member[0]);
    handle.take_block(member[0], owner, Origin::kAdopted, blocks[index]);
    handle.lease->memory = member[2];
    handle.read_only = nb::cast<bool>(member[3]);
  }
}

void attach(nb::handle_t<BufferHandle> self, Address start, nb::object memory, bool read_only,
            bool adopted) {
  BufferHandle& handle = *nb::inst_ptr<BufferHandle>(self);
  const auto owner = handle.core.require_open();
  Block block{.range = {start, handle.size}};
  if (adopted) {
    handle.core.retry_or_throw(
        [&] { return owner->device->adopt(bytes_at(start), handle.size, block); }, handle.size);
  }
  handle.take_block(self, owner, adopted ? Origin::kAdopted : Origin::kBorrowed, block);
  handle.lease->memory = std::move(memory);
  handle.read_only = read_only;
}

// For a buffer with a backing this does nothing and returns false, unless the caller says that it
// has written the buffer back.
bool free_buffer(BufferHandle& handle, bool is_written_back) {
  if (handle.lease != nullptr && handle.lease->owner == nullptr) {  // freed by close()
    handle.give_up_lease();
    return true;
  }
  // In either case, require_lease() raises the fitting error.
  if (handle.lease == nullptr || handle.lease->owner->device->is_forked()) handle.require_lease();
  if (handle.lease->backing.is_valid() && !is_written_back) return false;
  handle.give_up_lease();
  return true;
}

void hold_until(const BufferHandle& handle, StreamId stream, std::uint64_t ticket) {
  const std::shared_ptr<Lease>& lease = handle.require_lease();
  if (lease->origin == Origin::kAllocated) {
    handle.core.require(lease->owner->device->record_use(lease->block.start, {stream, ticket}));
  } else {
    handle.core.require_open()->keep_alive(std::make_shared<LeaseUse>(lease), {stream, ticket});
  }
}

// `kept` lists empty buffers, each with its offset. Returns false if the buffer is in use.
bool free_except(BufferHandle& handle, const nb::list& kept) {
  std::vector<std::pair<BufferHandle*, std::size_t>> parts;
  for (const nb::handle entry : kept) {
    parts.emplace_back(&nb::cast<BufferHandle&>(entry[0]), nb::cast<std::size_t>(entry[1]));
  }
  const std::shared_ptr<Lease> whole = handle.require_lease();
  if (whole->users != 0) return false;
  const auto owner = whole->owner;
  const std::size_t padding = owner->device->padding();
  std::vector<Range> keep;
  for (const auto& [part, offset] : parts) {
    const Address start = whole->block.start + offset;
    if (!keep.empty()) keep.back().size = std::min(keep.back().size, start - keep.back().start);
    keep.push_back(whole->block.overlap({start, part->size + padding}));
  }
  handle.core.require(owner->device->free_except(whole->block.start, keep));
  whole->detach();
  handle.give_up_lease();
  for (std::size_t index = 0; index < parts.size(); ++index) {
    BufferHandle& part = *parts[index].first;
    part.take_block(kept[index][0], owner, Origin::kAllocated,
                    {.range = keep[index], .stream = whole->stream});
    part.lease->serial = whole->serial;
  }
  return true;
}

// Makes a call that may take long on a buffer's bytes, unless they are borrowed.
template <class Call>
Outcome with_range(const BufferHandle& handle, Call call) {
  const LeaseUse use(handle.require_lease());
  if (use->origin == Origin::kBorrowed) return {};
  return without_gil([&] { return call(*use->owner->device, Range{use->block.start, use->size}); });
}

// Returns false if the device refuses with kInvalid, as it does to write back a pinned dirty page.
template <Outcome (Device::*kCall)(Range)>
bool move_pages(const BufferHandle& handle) {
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

// Returns the offset at which the buffer enters each pinned page, and whether it is dirty.
nb::list pinned_pages(const BufferHandle& handle) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): a finalizer may free the buffer
  const std::shared_ptr<Lease> lease = handle.require_lease();
  const std::shared_ptr<Device> device = lease->owner->device;
  nb::list pages;
  if (lease->users == 0) return pages;
  const Range range{lease->block.start, lease->size};
  const std::size_t page = device->page_size();
  for (Address at = range.start; at < range.end(); at = round_down(at, page) + page) {
    const std::optional<bool> dirty = device->is_dirty_if_pinned(at);
    if (dirty) pages.append(nb::make_tuple(at - range.start, *dirty));
  }
  return pages;
}

nb::object count_references(const BufferHandle& handle, std::uint8_t change, std::uint32_t count) {
  const Lease& lease = *handle.require_lease();
  const Outcome outcome = lease.owner->device->change_references(
      lease.block.start, static_cast<CountChange>(change), count);
  if (outcome.refusal == Refusal::kInvalid) return nb::none();
  handle.core.require(outcome);
  return nb::int_(count);
}

nb::object find_buffer(const Core& core, Address address) {
  const Lease* lease = core.require_open()->find(address);
  // A weak reference's callback can run while the buffer is being collected.
  const bool is_live = lease != nullptr && lease->buffer && Py_REFCNT(lease->buffer.ptr()) > 0;
  return is_live ? nb::borrow(lease->buffer) : nb::none();
}

// `parts` are (buffer, offset, size, write).
Pin* pin(const Core& core, const nb::list& parts, nb::handle stream, StreamId number) {
  auto pin = std::make_unique<Pin>(core.require_open(), number);
  for (const nb::handle part : parts) {
    const nb::object buffer = part[0];
    const Range range{nb::cast<std::size_t>(part[1]), nb::cast<std::size_t>(part[2])};
    const Access access = nb::cast<bool>(part[3]) ? Access::kWrite : Access::kRead;
    const BufferHandle& handle = nb::cast<BufferHandle&>(buffer);
    if (access == Access::kWrite && handle.read_only) core.call_python("read_only", handle.name);
    const std::shared_ptr<Lease>& lease = handle.require_lease();
    const std::size_t padding = lease->owner->device->padding();
    pin->add(lease, lease->block.overlap({lease->block.start + range.start, range.size + padding}),
             access);
  }
  if (const std::vector<StreamPoint> points = pin->earlier_owners_work(); !points.empty()) {
    core.call_python("avoid", as_list(points), stream);
  }
  for (Outcome outcome = pin->acquire(); !outcome.ok(); outcome = pin->acquire()) {
    core.handle_refusal(outcome, pin->bytes());
  }
  return pin.release();
}

}  // namespace

void bind_buffers(nb::module_& module) {
  nb::class_<BufferHandle>(module, "Handle")
      .def(nb::init<nb::handle, std::size_t, nb::handle, nb::handle, nb::handle, bool>(),
           "engine"_a, "size"_a, "stream"_a.none(), "name"_a, "tag"_a, "persistent"_a)
      .def_ro("_engine", &BufferHandle::engine)
      .def_ro("_size", &BufferHandle::size)
      .def_ro("_name", &BufferHandle::name)
      .def_ro("_tag", &BufferHandle::tag)
      .def_ro("_persistent", &BufferHandle::persistent)
      .def_ro("_read_only", &BufferHandle::read_only)
      .def_ro("_stream", &BufferHandle::stream)
      .def_rw("_last_move", &BufferHandle::last_move, nb::arg().none())
      .def_prop_rw(
          "_home",
          [](const BufferHandle& self) {
            return self.lease && self.lease->backing.is_valid() ? self.lease->backing : nb::none();
          },
          [](const BufferHandle& self, nb::object backing) {
            self.require_lease()->backing = std::move(backing);
          })
      .def("_pinned_pages", pinned_pages)
      .def("_report_unpins", [](const BufferHandle& self,
                                bool report) { self.require_lease()->reports_unpins = report; })
      .def("_set_dirty",
           [](const BufferHandle& self, std::size_t offset, bool dirty) {
             self.core.require(with_range(self, [&](Device& device, Range range) {
               return device.set_dirty(range.start + offset, dirty);
             }));
           })
      .def("_has_memory",
           [](const BufferHandle& self) {
             return self.lease && self.lease->owner && self.core.owner;
           })
      .def("_is_pinned", [](const BufferHandle& self) { return self.require_lease()->users != 0; })
      .def("_address", [](const BufferHandle& self) { return self.require_lease()->block.start; })
      .def("_origin",
           [](const BufferHandle& self) { return static_cast<int>(self.require_lease()->origin); })
      .def("_allocate", allocate)
      .def("_attach", attach, "start"_a, "memory"_a.none(), "read_only"_a, "adopted"_a)
      .def("_free", free_buffer)
      .def("_free_except", free_except)
      .def("_hold_until", hold_until)
      .def("_count_references", count_references)
      .def("_prefetch", move_pages<&Device::prefetch>)
      .def("_load", move_pages<&Device::load>)
      .def("_save", move_pages<&Device::save>)
      .def("_offload", move_pages<&Device::offload>)
      .def("_write_back", move_pages<&Device::write_back>)
      .def("_zero",
           [](const BufferHandle& self, std::size_t offset, std::size_t size) {
             self.core.require(with_range(self, [&](Device& device, Range range) {
               return device.zero({range.start + offset, size});
             }));
           })
      .def("_resident_bytes",
           [](const BufferHandle& self) {
             std::size_t bytes = self.size;
             self.core.require(with_range(self, [&](Device& device, Range range) {
               return device.resident_bytes(range, bytes);
             }));
             return bytes;
           })
      .def("_pending", [](const BufferHandle& self) {
        const Lease& lease = *self.require_lease();
        return as_list(lease.owner->device->pins_on(lease.block, UINT64_MAX));
      });

  nb::class_<Pin>(module, "Pin").def("address", &Pin::address).def("release", &Pin::release);

  module.def("allocate", allocate_new, "type"_a, "engine"_a, "size"_a.none(), "stream"_a.none(),
             "number"_a, "name"_a.none(), "tag"_a.none(), "persistent"_a.none());
  module.def("allocate_group", allocate_group);
  module.def("adopt_group", adopt_group);
  module.def("find_buffer", find_buffer);
  module.def("pin", pin, "engine"_a, "parts"_a, "stream"_a.none(), "number"_a,
             nb::rv_policy::take_ownership);
}

}  // namespace ebbtide::bindings
