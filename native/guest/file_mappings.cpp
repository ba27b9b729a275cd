#include "guest/file_mappings.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstring>

#include "guest/guest.hpp"
#include "guest/hook.hpp"
#include "guest/report.hpp"

namespace ebbtide::guest {
namespace {

// Beyond the end of its file a mapping raises SIGBUS, which the copy must not meet.
bool lies_within_file(int descriptor, off_t offset, std::size_t size) {
  struct stat file{};
  if (offset < 0 || sys::call(SYS_fstat, descriptor, &file) < 0) return false;
  return S_ISREG(file.st_mode) && offset + size <= round_up(file.st_size, sys::page_size());
}

Range whole_pages(Range range) { return {range.start, round_up(range.size, guest().page_size())}; }

void free_addresses(Range whole) {
  require(EngineCall()->discard(whole_pages(whole)));
  guest().heap().free(bytes_at(whole.start));
}

void release(Range whole, Address original) {
  free_addresses(whole);
  sys::unmap(bytes_at(original), whole.size);
}

// Writes only where the bytes differ, so that the rest stays the file's.
void copy_changes(Range from, Address to) {
  const std::size_t step = sys::page_size();
  for (std::size_t done = 0; done < from.size; done += step) {
    const Address at = from.start + done;
    if (at % guest().page_size() == 0 && EngineCall()->shows_file(at)) {
      done += guest().page_size() - step;
    } else if (std::memcmp(bytes_at(to + done), bytes_at(at), step) != 0) {
      std::memcpy(bytes_at(to + done), bytes_at(at), step);
      note_unmanaged(step);
    }
  }
}

}  // namespace

void* FileMappings::adopt(std::size_t size, int descriptor, off_t offset) {
  const std::size_t page = guest().page_size();
  if (size < page || size > arena().size) return nullptr;
  size = round_up(size, sys::page_size());
  if (!lies_within_file(descriptor, offset, size)) return nullptr;
  const long original = sys::call(SYS_mmap, 0, size, PROT_READ, MAP_PRIVATE, descriptor, offset);
  if (original < 0) return nullptr;
  void* block = guest().heap().allocate(round_up(size, page), page, Heap::Kind::kLazy);
  if (block == nullptr) {
    sys::unmap(bytes_at(original), size);
    return nullptr;
  }
  const Range whole{address_of(block), size};
  require(EngineCall()->discard(whole_pages(whole)));
  const Locked locked(lock_);
  const Status mapped = EngineCall()->adopt_mapping(whole, [&] {
    return status_of(
        sys::call(SYS_mmap, block, size, PROT_READ, MAP_PRIVATE | MAP_FIXED, descriptor, offset),
        Failure::kMapping);
  });
  if (mapped.ok() && add({whole, whole, static_cast<Address>(original)})) return block;
  release(whole, original);
  return nullptr;
}

void FileMappings::unmap(Range range) {
  const Locked locked(lock_);
  for (std::size_t index = count_; index-- > 0;) {
    const Piece piece = pieces_[index];
    const Range gone = piece.range.overlap(range);
    if (gone.empty()) continue;
    pieces_[index] = pieces_[--count_];
    for (const Range kept : {Range::between(piece.range.start, gone.start),
                             Range::between(gone.end(), piece.range.end())}) {
      if (!kept.empty() && !add({kept, piece.whole, piece.original})) {
        stop({Failure::kMapping, ENOMEM});
      }
    }
    if (pieces_of(piece.whole) != 0) {
      require(EngineCall()->discard(gone.inner(guest().page_size())));
    } else {
      release(piece.whole, piece.original);
    }
  }
}

std::optional<void*> FileMappings::move_out(Range range, std::size_t new_size, int flags,
                                            void* target) {
  const Locked locked(lock_);
  const auto piece = std::ranges::find_if(pieces(), [&](const Piece& each) {
    return each.whole.start == range.start && each.range.start == range.start &&
           each.range.size == range.size;
  });
  if (piece == pieces().end() || pieces_of(piece->whole) != 1 ||
      guest().residency.is_wired(range) || (flags & ~(MREMAP_MAYMOVE | MREMAP_FIXED)) != 0) {
    return std::nullopt;
  }
  long moved = sys::call(SYS_mprotect, piece->original, piece->whole.size, PROT_READ | PROT_WRITE);
  if (moved == 0)
    moved = sys::call(SYS_mremap, piece->original, piece->whole.size, new_size, flags, target);
  if (moved < 0) return fail<void*>(static_cast<int>(-moved));
  copy_changes({range.start, std::min(range.size, new_size)}, moved);
  free_addresses(piece->whole);
  *piece = pieces_[--count_];
  return bytes_at(moved);
}

std::optional<Address> FileMappings::original(Address address) {
  const Locked locked(lock_);
  for (const Piece& piece : pieces()) {
    if (piece.range.contains(address)) return piece.original + (address - piece.whole.start);
  }
  return std::nullopt;
}

std::size_t FileMappings::pieces_of(Range whole) {
  return std::ranges::count(pieces(), whole.start,
                            [](const Piece& piece) { return piece.whole.start; });
}

bool FileMappings::add(const Piece& piece) {
  if (count_ == pieces_.size() && !pieces_.grow(2 * count_ + 64)) return false;
  pieces_[count_++] = piece;
  return true;
}

}  // namespace ebbtide::guest
