// What memory each system call hands to the kernel. A call's shape has a letter for each argument:
//
//   .        not a pointer, or an address that the kernel does not follow
//   s        a string
//   p  P     a structure of up to 256 bytes, or up to a kilobyte
//   0 to 5   a buffer, with its size in that argument
//   a to f   an array of items of up to 8 bytes, counted in argument 0 to 5
//   A to F   the same with items of up to 16 bytes
//   l        a buffer whose size the next argument points to
//   n        a set of descriptors for select()
//   q        a System V message
//   v        the vector of mincore()
//   m  M     a signal mask to wait with, or the pair that points to one and gives its size
//   w  W     an int whose address the kernel keeps, or such a structure, followed by its size
//   ?        unknown: a buffer if it points to managed memory
//   x        the same, and the memory may hold pointers in turn
//   r        the same for an ioctl(), whose request may give the size
//   t  i     the buffer or the iovecs of a transfer (memory/transfer.hpp)
//   h  H     the message or the messages of a transfer
#pragma once

#include <string_view>

#include "preload/support/hook.hpp"

namespace ebbtide::preload {

inline constexpr int kNameMapping = 0x53564d41;  // PR_SET_VMA, which older headers lack

// Every argument of a call that is not known is '?'. Signal-safe.
std::string_view shape_of_call(long number, const Words& words);

}  // namespace ebbtide::preload
