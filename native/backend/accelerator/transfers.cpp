#include "backend/accelerator/transfers.hpp"

#include <algorithm>
#include <cstring>

#include "platform/memory.hpp"

namespace ebbtide {

Transfers::~Transfers() {
  for (const Channel& channel : idle_channels_) {
    if (channel.stream != nullptr) accelerator_.destroy_stream(channel.stream);
    if (channel.staging != 0) accelerator_.free_host(channel.staging);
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
Status Transfers::with_channel(Work work) {
  Channel channel;
  if (const Locked locked(lock_); !idle_channels_.empty()) {
    channel = idle_channels_.back();
    idle_channels_.pop_back();
  }
  Status status = open(channel);
  if (status.ok()) status = work(channel);
  const Locked locked(lock_);
  idle_channels_.push_back(channel);
  return status;
}

Status Transfers::open(Channel& channel) {
  if (Accelerator::Stream stream = nullptr; channel.stream == nullptr) {
    EBBTIDE_TRY(accelerator_.create_stream(stream));
    channel.stream = stream;
  }
  if (Address staging = 0; channel.staging == 0) {
    EBBTIDE_TRY(accelerator_.allocate_host(kStagingBytes, staging));
    channel.staging = staging;
  }
  return {};
}

Status Transfers::copy(const Channel& channel, CopyKind kind, Address to, Address from,
                       std::size_t size) {
  EBBTIDE_TRY(accelerator_.copy(kind, to, from, size, channel.stream));
  return accelerator_.wait_for_stream(channel.stream);
}

Status Transfers::upload(Address to, const std::byte* from, std::size_t size) {
  if (size == 0) return {};
  return with_channel([&](const Channel& channel) {
    if (is_page_locked(from)) return copy(channel, CopyKind::kToDevice, to, address_of(from), size);
    for (std::size_t done = 0; done < size; done += kStagingBytes) {
      const std::size_t part = std::min(kStagingBytes, size - done);
      std::memcpy(bytes_at(channel.staging), from + done, part);
      EBBTIDE_TRY(copy(channel, CopyKind::kToDevice, to + done, channel.staging, part));
    }
    return Status{};
  });
}

Status Transfers::download(std::byte* to, Address from, std::size_t size) {
  if (size == 0) return {};
  return with_channel([&](const Channel& channel) {
    if (is_page_locked(to)) return copy(channel, CopyKind::kToHost, address_of(to), from, size);
    for (std::size_t done = 0; done < size; done += kStagingBytes) {
      const std::size_t part = std::min(kStagingBytes, size - done);
      EBBTIDE_TRY(copy(channel, CopyKind::kToHost, channel.staging, from + done, part));
      std::memcpy(to + done, bytes_at(channel.staging), part);
    }
    return Status{};
  });
}

Status Transfers::zero(Range range) {
  if (range.empty()) return {};
  return with_channel([&](const Channel& channel) {
    EBBTIDE_TRY(accelerator_.zero(range, channel.stream));
    return accelerator_.wait_for_stream(channel.stream);
  });
}

}  // namespace ebbtide
