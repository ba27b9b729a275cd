// The accelerator behind the fake drivers, as unforgiving as it can be made:
//  - A broken rule ends the process, with its name.
//  - Queued work runs as late as the program allows: when it is waited for, or polled repeatedly.
//  - New memory holds noise, and the host cannot touch device memory.
//  - Memory cannot be unmapped or freed while queued work uses it, and two streams cannot use the
//    same bytes, one of them writing, unless an event orders them.
//  - A device, its peers included, reaches only the mappings to which it has been granted access.
// Tests steer it through the fake_* functions at the end.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <string_view>
#include <type_traits>
#include <vector>

namespace fake {

using Address = std::uintptr_t;

inline void require(bool kept, const char* rule) {
  if (kept) return;
  std::fprintf(stderr, "fake driver: %s\n", rule);
  std::abort();
}

inline void fill_with_noise(void* start, std::size_t size) {
  constexpr std::size_t kChunk = 4093;
  static std::minstd_rand random;
  static const std::vector<char> noise = [] {
    std::vector<char> bytes(2 * kChunk);
    std::ranges::generate(bytes, std::ref(random));
    return bytes;
  }();
  for (std::size_t done = 0; done < size; done += kChunk) {
    std::memcpy(static_cast<char*>(start) + done, &noise[random() % kChunk],
                std::min(kChunk, size - done));
  }
}

struct Memory {
  int device;
  std::size_t size;
  char* bytes;  // a shared mapping, so that mremap can map it at other addresses too
  int mappings = 0;
};

struct Mapping {
  Memory* memory;
  unsigned readers = 0;  // a bit for each device that has been granted access
};

struct Reservation {
  std::size_t size;
  Address allocation;
};

// A run of physical device memory or of host memory, whatever device address it was named by.
struct ByteRange {
  char* bytes;
  std::size_t size;
  Address mapping = 0;  // where the mapping through which it is reached starts
};
using ByteRanges = std::vector<ByteRange>;

struct Stream;
// The moment at which a stream has done this many items of work.
struct Point {
  Stream* stream = nullptr;
  std::uint64_t work = 0;
};

struct Work {
  ByteRanges to, from;  // with no `from`, `to` is filled with `value`
  int value = 0;
  Point after;
  std::uint64_t serial = 0;
};

struct Stream {
  int device;
  bool destroyed = false;
  std::deque<Work> queue;
  std::uint64_t queued = 0, done = 0;
};

struct Event {
  int device;
  Point point;
  int polls = 0;
};

class Machine {
 public:
  static constexpr int kMaxDevices = 4;

  std::mutex lock;
  std::map<std::string_view, long> values{{"devices", 2},
                                          {"capacity", 1L << 30},
                                          {"granularity", 2L << 20},
                                          {"virtual_memory", 1},
                                          {"has_peers", 1},
                                          {"polls_to_finish", 3},
                                          {"host_runs_kernels", 0},
                                          {"calls_until_failure", 0},
                                          {"failure_sticks", 0},
                                          {"failures", 0},
                                          {"device_waits", 0},
                                          {"device_waits_stall", 0},
                                          {"device_waits_fail", 0},
                                          {"bytes", 0},
                                          {"peak_bytes", 0},
                                          {"creations", 0},
                                          {"maps", 0},
                                          {"grants", 0},
                                          {"unmaps", 0},
                                          {"configured", 0},
                                          {"copied_bytes", 0},
                                          {"released_bytes", 0},
                                          {"pageable_copies", 0},
                                          {"objects", 0}};

  long& operator[](std::string_view name) {
    const auto found = values.find(name);
    require(found != values.end(), "there is no such setting");
    return found->second;
  }

  // Says whether this is the call that the test wants to fail.
  bool should_fail() {
    long& countdown = (*this)["calls_until_failure"];
    if (countdown == 0 || --countdown != 0) return false;
    countdown = (*this)["failure_sticks"];
    ++(*this)["failures"];
    return true;
  }

  std::size_t granularity() { return (*this)["granularity"]; }
  std::size_t free_bytes(int device) { return (*this)["capacity"] - used_[device]; }

  Address reserve(std::size_t size, std::size_t alignment) {
    // The start has the promised alignment and no more, so that a caller cannot rely on luck.
    alignment = std::max(alignment, granularity());
    const auto allocation = reinterpret_cast<Address>(map_inaccessible(0, size + 3 * alignment));
    if (allocation == reinterpret_cast<Address>(MAP_FAILED)) return 0;
    const Address start = (allocation / (2 * alignment) + 1) * 2 * alignment + alignment;
    reservations_[start] = {size, allocation};
    ++(*this)["objects"];
    return start;
  }

  // Returns the size.
  std::size_t unreserve(Address start) {
    const auto found = reservations_.find(start);
    require(found != reservations_.end(), "only a reservation's start can be released");
    const auto [size, allocation] = found->second;
    require(mappings_.lower_bound(start) == mappings_.lower_bound(start + size),
            "a reservation is released with memory mapped in it");
    munmap(reinterpret_cast<void*>(allocation), start + size - allocation);
    reservations_.erase(found);
    --(*this)["objects"];
    return size;
  }

  Memory* create(int device, std::size_t size) {
    require(size != 0 && size % granularity() == 0, "memory comes in whole granules");
    if (size > free_bytes(device)) return nullptr;
    void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    require(bytes != MAP_FAILED, "the host has no memory to play the device's");
    fill_with_noise(bytes, size);
    used_[device] += size;
    (*this)["peak_bytes"] = std::max((*this)["peak_bytes"], (*this)["bytes"] += size);
    ++(*this)["creations"];
    return add_object(memories_, Memory{device, size, static_cast<char*>(bytes)});
  }

  void release(void* handle) {
    const Memory& released = memory(handle);
    require(released.mappings == 0, "memory is released while mapped");
    munmap(released.bytes, released.size);
    used_[released.device] -= released.size;
    (*this)["bytes"] -= released.size;
    delete_object(memories_, handle);
  }

  void map(Address start, std::size_t size, Memory& memory) {
    require(size == memory.size, "a mapping has the size of its memory");
    require(start % granularity() == 0, "a mapping starts on a granule");
    auto reserved = reservations_.upper_bound(start);
    require(reserved != reservations_.begin(), "a mapping lies in a reservation");
    --reserved;
    require(start + size <= reserved->first + reserved->second.size,
            "a mapping lies in a reservation");
    require(mapping_at(start) == mappings_.end() &&
                mappings_.lower_bound(start) == mappings_.lower_bound(start + size),
            "the range is mapped already");
    mappings_[start] = {&memory};
    ++(*this)["maps"];
    ++memory.mappings;
  }

  void permit(Address start, std::size_t size, int device) {
    require(size != 0, "access is set on whole mappings");
    for (Address at = start; at != start + size;) {
      const auto found = mappings_.find(at);
      require(found != mappings_.end(), "access is set on whole mappings");
      Mapping& mapping = found->second;
      require(mapping.memory->device == device || (*this)["has_peers"] != 0,
              "access is set for a device that is no peer");
      mapping.readers |= 1U << device;
      if ((*this)["host_runs_kernels"] != 0) {
        require(mremap(mapping.memory->bytes, 0, mapping.memory->size,
                       MREMAP_MAYMOVE | MREMAP_FIXED, at) != MAP_FAILED,
                "the host cannot show the memory");
      }
      at += mapping.memory->size;
    }
  }

  // Returns the size.
  std::size_t unmap(Address start) {
    const auto found = mappings_.find(start);
    require(found != mappings_.end(), "only a whole mapping can be unmapped");
    Memory& memory = *found->second.memory;
    require(!is_in_flight([&](const ByteRange& used) { return used.mapping == start; }),
            "memory in flight is unmapped");
    if ((*this)["host_runs_kernels"] != 0) map_inaccessible(start, memory.size);
    --memory.mappings;
    mappings_.erase(found);
    return memory.size;
  }

  void* allocate_host(std::size_t size) {
    require(size != 0, "host memory has a size");
    // The memory is aligned to 64 bytes and no more.
    char* bytes = static_cast<char*>(std::aligned_alloc(128, (size / 128 + 2) * 128)) + 64;
    fill_with_noise(bytes, std::min<std::size_t>(size, 8 << 20));
    pinned_[bytes] = size;
    ++(*this)["objects"];
    return bytes;
  }

  void free_host(void* start) {
    const auto found = pinned_.find(static_cast<char*>(start));
    require(found != pinned_.end(), "this is not the start of pinned host memory");
    const ByteRanges freed{{found->first, found->second}};
    require(!is_in_flight([&](const ByteRange& used) { return overlap({used}, freed); }),
            "host memory in flight is freed");
    std::free(found->first - 64);
    pinned_.erase(found);
    --(*this)["objects"];
  }

  ByteRanges on_device(Address start, std::size_t size, const Stream& stream) {
    ByteRanges ranges;
    for (const Address end = start + size; start != end; start += ranges.back().size) {
      const auto found = mapping_at(start);
      require(found != mappings_.end(), "unmapped memory is touched");
      require((found->second.readers >> stream.device & 1) != 0,
              "memory is touched by a device that has not been granted access");
      const Memory& memory = *found->second.memory;
      const std::size_t offset = start - found->first;
      ranges.push_back(
          {memory.bytes + offset, std::min(end - start, memory.size - offset), found->first});
    }
    return ranges;
  }

  ByteRanges on_host(const void* start, std::size_t size) {
    char* bytes = static_cast<char*>(const_cast<void*>(start));
    auto pinned = pinned_.upper_bound(bytes);
    if (pinned == pinned_.begin() || (--pinned, bytes + size > pinned->first + pinned->second)) {
      ++(*this)["pageable_copies"];
    }
    return {{bytes, size}};
  }

  Stream* create_stream(int device) {
    ++(*this)["objects"];
    return &streams_.emplace_back(Stream{device});
  }

  void destroy_stream(Stream& stream) {
    require(std::ranges::all_of(stream.queue, [](const Work& work) { return work.to.empty(); }),
            "a stream is destroyed with work queued");
    finish({&stream, stream.queued});
    stream.destroyed = true;
    --(*this)["objects"];
  }

  // Null is the device's default stream.
  Stream& stream(void* handle, int device) {
    if (handle == nullptr) return streams_[device];
    for (Stream& known : streams_) {
      if (&known != handle || known.destroyed) continue;
      require(known.device == device, "a stream is used in another device's context");
      return known;
    }
    require(false, "there is no such stream");
    std::abort();
  }

  void queue(Stream& stream, Work work) {
    work.serial = ++serial_;
    stream.queue.push_back(std::move(work));
    ++stream.queued;
  }

  void finish(Point point) {
    while (point.stream != nullptr && point.stream->done < point.work) {
      const Work work = std::move(point.stream->queue.front());
      finish(work.after);
      point.stream->queue.pop_front();
      check_order(work, *point.stream);
      perform(work);
      ++point.stream->done;
    }
  }

  void finish_device(int device) {
    for (Stream& stream : streams_) {
      if (stream.device == device) finish({&stream, stream.queued});
    }
  }

  Event* create_event(int device) { return add_object(events_, Event{device}); }
  void destroy_event(void* handle) { delete_object(events_, &event(handle)); }

  void record(Event& event, Stream& stream) {
    require(event.device == stream.device, "an event is recorded on another device");
    event = {event.device, {&stream, stream.queued}};
  }

  bool poll(Event& event) {
    if (++event.polls == (*this)["polls_to_finish"]) finish(event.point);
    return event.point.stream == nullptr || event.point.stream->done >= event.point.work;
  }

  Memory& memory(void* handle) { return known(memories_, handle, "there is no such memory"); }
  Event& event(void* handle) { return known(events_, handle, "there is no such event"); }

 private:
  template <class T>
  using Objects = std::map<void*, T*>;

  template <class T>
  T* add_object(Objects<T>& objects, T value) {
    T* object = new T(value);
    ++(*this)["objects"];
    return objects[object] = object;
  }
  template <class T>
  void delete_object(Objects<T>& objects, void* handle) {
    delete objects.extract(handle).mapped();
    --(*this)["objects"];
  }
  template <class T>
  static T& known(Objects<T>& objects, void* handle, const char* rule) {
    require(objects.contains(handle), rule);
    return *objects[handle];
  }

  static void* map_inaccessible(Address start, std::size_t size) {
    return mmap(reinterpret_cast<void*>(start), size, PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start != 0 ? MAP_FIXED : 0), -1, 0);
  }

  std::map<Address, Mapping>::iterator mapping_at(Address address) {
    auto found = mappings_.upper_bound(address);
    if (found == mappings_.begin()) return mappings_.end();
    --found;
    return address - found->first < found->second.memory->size ? found : mappings_.end();
  }

  static bool overlap(const ByteRanges& some, const ByteRanges& others) {
    for (const ByteRange& one : some) {
      for (const ByteRange& other : others) {
        if (one.bytes < other.bytes + other.size && other.bytes < one.bytes + one.size) return true;
      }
    }
    return false;
  }

  template <class Matches>  // bool(const ByteRange&)
  bool is_in_flight(Matches matches) const {
    for (const Stream& stream : streams_) {
      for (const Work& work : stream.queue) {
        if (std::ranges::any_of(work.to, matches) || std::ranges::any_of(work.from, matches))
          return true;
      }
    }
    return false;
  }

  // Looks for older work on other streams that uses the same bytes. If an event had ordered the
  // two, that work would have run by now.
  void check_order(const Work& work, const Stream& own) const {
    for (const Stream& stream : streams_) {
      for (const Work& other : stream.queue) {
        if (&stream == &own || other.serial > work.serial) break;
        require(!overlap(work.to, other.to) && !overlap(work.to, other.from) &&
                    !overlap(work.from, other.to),
                "two streams race for the same memory");
      }
    }
  }

  void perform(const Work& work) {
    std::vector<char> bytes_read;
    for (const ByteRange& range : work.from) {
      bytes_read.insert(bytes_read.end(), range.bytes, range.bytes + range.size);
    }
    (*this)["copied_bytes"] += bytes_read.size();
    std::size_t done = 0;
    for (const ByteRange& range : work.to) {
      if (work.from.empty()) {
        std::memset(range.bytes, work.value, range.size);
      } else {
        std::memcpy(range.bytes, bytes_read.data() + done, range.size);
      }
      done += range.size;
    }
  }

  std::size_t used_[kMaxDevices] = {};
  std::map<Address, Reservation> reservations_;
  std::map<Address, Mapping> mappings_;
  std::map<char*, std::size_t> pinned_;
  Objects<Memory> memories_;
  Objects<Event> events_;
  std::deque<Stream> streams_{{0}, {1}, {2}, {3}};
  std::uint64_t serial_ = 0;
};

// The machine is never destroyed, since the program's threads may outlive main.
static Machine& machine = *new Machine;

using Locked = std::lock_guard<std::mutex>;

// Runs the body of a driver call. One that returns nothing has succeeded, which is result 0.
template <class Result, class Body>
Result result_of(Body body) {
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return Result{};
  } else {
    return body();
  }
}

}  // namespace fake

extern "C" {

void fake_set(const char* name, long value) {
  const fake::Locked locked(fake::machine.lock);
  fake::machine[name] = value;
}

long fake_get(const char* name) {
  const fake::Locked locked(fake::machine.lock);
  return fake::machine[name];
}

// These stand for what a framework does with its own streams.

void* fake_create_stream(int device) {
  const fake::Locked locked(fake::machine.lock);
  --fake::machine["objects"];  // not ebbtide's to destroy
  return fake::machine.create_stream(device);
}

void fake_launch_fill(int device, void* handle, fake::Address start, std::size_t size, int value) {
  const fake::Locked locked(fake::machine.lock);
  fake::Stream& stream = fake::machine.stream(handle, device);
  fake::machine.queue(stream, {.to = fake::machine.on_device(start, size, stream), .value = value});
}

void fake_read(int device, void* handle, fake::Address start, std::size_t size, char* to) {
  const fake::Locked locked(fake::machine.lock);
  fake::Stream& stream = fake::machine.stream(handle, device);
  fake::machine.queue(stream, {{{to, size}}, fake::machine.on_device(start, size, stream)});
  fake::machine.finish({&stream, stream.queued});
}
}
