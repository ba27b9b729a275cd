// A library that maps memory for itself. With -DALLOCATOR it also stands in for calloc(),
// and with -DOWN_BLOCK for malloc() and free().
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

#ifdef OWN_BLOCK
void* __libc_malloc(size_t size);
void __libc_free(void* start);
void (*while_allocating)(void);
static _Alignas(16) char own_block[12345];

void* malloc(size_t size) {
  if (size != sizeof own_block || while_allocating == NULL) return __libc_malloc(size);
  while_allocating();
  return own_block;
}

void free(void* start) {
  if (start != own_block) __libc_free(start);
}
#endif
