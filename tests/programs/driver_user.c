// An extension module: it is linked to the driver, and is itself loaded privately.
#include <stddef.h>

int cudaHostRegister(void* start, size_t size, unsigned flags);

int pin_memory(void* start, size_t size) { return cudaHostRegister(start, size, 0) == 0 ? 0 : -1; }
