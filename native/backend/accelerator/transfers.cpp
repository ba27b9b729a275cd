#include "backend/accelerator/transfers.hpp"

#include <algorithm>
#include <cstring>

#include "platform/memory.hpp"

namespace ebbtide {

Transfers::~Transfers() {
  for (const Lane& lane : idle_lanes_) {
    if (lane.stream != nullptr) accelerator_.destroy_stream(lane.stream);
    if (lane.staging != 0) accelerator_.free_host(lane.staging);
  }
}

Status Transfers::allocate_host(std::size_t size, std::byte*& memory) {
  Range range{0, size + sys::page_size()};
  EBBTIDE_TRY(accelerator_.allocate_host(range.size, range.start));
  memory = bytes_at(round_up(range.start, sys::page_size()));
  const Locked locked(lock_);
  page_locked_.push_back(range);
  return {};
}

void Transfers::free_host(std::byte* memory) {
  const Locked locked(lock_);
  std::erase_if(page_locked_, [&](Range range) {
    if (!range.contains(address_of(memory))) return false;
    accelerator_.free_host(range.start);
    return true;
  });
}

bool Transfers::is_page_locked(const std::byte* memory) {
  const Locked locked(lock_);
  return std::ranges::any_of(page_locked_,
                             [&](Range range) { return range.contains(address_of(memory)); });
}

template <class Work>
Status Transfers::on_a_lane(Work work) {
  Lane lane;
  if (const Locked locked(lock_); !idle_lanes_.empty()) {
    lane = idle_lanes_.back();
    idle_lanes_.pop_back();
  }
  Status status = open(lane);
  if (status.ok()) status = work(lane);
  const Locked locked(lock_);
  idle_lanes_.push_back(lane);
  return status;
}

Status Transfers::open(Lane& lane) {
  if (Accelerator::Stream stream = nullptr; lane.stream == nullptr) {
    EBBTIDE_TRY(accelerator_.create_stream(stream));
    lane.stream = stream;
  }
  if (Address staging = 0; lane.staging == 0) {
    EBBTIDE_TRY(accelerator_.allocate_host(kStagingBytes, staging));
    lane.staging = staging;
  }
  return {};
}

Status Transfers::copy(const Lane& lane, CopyKind kind, Address to, Address from,
                       std::size_t size) {
  EBBTIDE_TRY(accelerator_.copy(kind, to, from, size, lane.stream));
  return accelerator_.wait_for_stream(lane.stream);
}

Status Transfers::upload(Address to, const std::byte* from, std::size_t size) {
  if (size == 0) return {};
  return on_a_lane([&](const Lane& lane) {
    if (is_page_locked(from)) return copy(lane, CopyKind::kToDevice, to, address_of(from), size);
    for (std::size_t done = 0; done < size; done += kStagingBytes) {
      const std::size_t part = std::min(kStagingBytes, size - done);
      std::memcpy(bytes_at(lane.staging), from + done, part);
      EBBTIDE_TRY(copy(lane, CopyKind::kToDevice, to + done, lane.staging, part));
    }
    return Status{};
  });
}

Status Transfers::download(std::byte* to, Address from, std::size_t size) {
  if (size == 0) return {};
  return on_a_lane([&](const Lane& lane) {
    if (is_page_locked(to)) return copy(lane, CopyKind::kToHost, address_of(to), from, size);
    for (std::size_t done = 0; done < size; done += kStagingBytes) {
      const std::size_t part = std::min(kStagingBytes, size - done);
      EBBTIDE_TRY(copy(lane, CopyKind::kToHost, lane.staging, from + done, part));
      std::memcpy(to + done, bytes_at(lane.staging), part);
    }
    return Status{};
  });
}

Status Transfers::zero(Range range) {
  if (range.empty()) return {};
  return on_a_lane([&](const Lane& lane) {
    EBBTIDE_TRY(accelerator_.zero(range, lane.stream));
    return accelerator_.wait_for_stream(lane.stream);
  });
}

}  // namespace ebbtide
