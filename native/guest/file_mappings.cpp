#include "guest/file_mappings.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>

#include "guest/guest.hpp"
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

void release(Range whole, Address original) {
  require(EngineCall()->discard(whole_pages(whole)));
  guest().heap().free(bytes_at(whole.start));
  sys::unmap(bytes_at(original), whole.size);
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
  if (sys::call(SYS_mmap, block, size, PROT_READ, MAP_PRIVATE | MAP_FIXED, descriptor, offset) >=
      0) {
    EngineCall()->adopt_mapping(whole);
    if (add({whole, whole, static_cast<Address>(original)})) return block;
  }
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
      if (!kept.empty() && !add({kept, piece.whole, piece.original}))
        stop({Failure::kMapping, ENOMEM});
    }
    const bool any_left =
        std::any_of(pieces_.data(), pieces_.data() + count_,
                    [&](const Piece& other) { return other.whole.start == piece.whole.start; });
    if (any_left) {
      require(EngineCall()->discard(gone.inner(guest().page_size())));
    } else {
      release(piece.whole, piece.original);
    }
  }
}

std::optional<Address> FileMappings::original(Address address) {
  const Locked locked(lock_);
  for (const Piece& piece : std::span(pieces_.data(), count_)) {
    if (piece.range.contains(address)) return piece.original + (address - piece.whole.start);
  }
  return std::nullopt;
}

bool FileMappings::add(const Piece& piece) {
  if (count_ == pieces_.size() && !pieces_.grow(2 * count_ + 64)) return false;
  pieces_[count_++] = piece;
  return true;
}

}  // namespace ebbtide::guest
