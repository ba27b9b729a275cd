// A library that maps memory for itself. With -DALLOCATOR it also stands in for calloc().
#include <stdlib.h>
#include <sys/mman.h>

void* map_own(size_t size) {
  return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

void* allocate_own(size_t size) { return calloc(size, 1); }

#ifdef ALLOCATOR
void* __libc_calloc(size_t count, size_t each);
void* calloc(size_t count, size_t each) { return __libc_calloc(count, each); }
#endif
