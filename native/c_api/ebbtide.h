/* ebbtide's library for C and C++: devices, buffers, pins and streams.
 *
 * A buffer's address never changes; only the memory behind it comes and goes. Touch it only under a
 * pin, and write it only under a pin for writing.
 *
 * Every call is thread-safe, but a handle must not be used during or after the call that ends it.
 * No call works in a task, in a signal handler, or on a device that a fork has inherited. A call
 * that fails loses no contents. */
#ifndef EBBTIDE_H
#define EBBTIDE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct ebbtide_device ebbtide_device;
typedef struct ebbtide_buffer ebbtide_buffer;
typedef struct ebbtide_pin ebbtide_pin;
typedef struct ebbtide_stream ebbtide_stream;

typedef enum ebbtide_status {
  EBBTIDE_OK = 0,
  EBBTIDE_INVALID = 1,       /* a mistake in the call */
  EBBTIDE_OUT_OF_MEMORY = 2, /* the budget, the lower tiers or the driver have no room */
  EBBTIDE_FAILED = 3         /* the disk, the kernel or the driver failed */
} ebbtide_status;

/* Says why this thread's latest failed call failed. The text lasts until its next failure. */
const char* ebbtide_last_error(void);

/* Devices. */

/* Start from all zeros, and set the budget at least. */
typedef struct ebbtide_options {
  const char* kind;      /* "host" (or NULL), "gmem", "cuda" or "ascend" */
  int index;             /* which one of that kind */
  size_t budget;         /* the most memory that it holds, rounded down to pages */
  size_t host_cache;     /* host memory for offloaded pages, beyond the budget */
  const char* spill_dir; /* where the spill file goes; NULL for no disk */
  size_t spill_limit;    /* its largest size; 0 for the disk's free space, up to 256 GiB */
  size_t page_size;      /* a power of two; 0 to have it chosen */
  size_t reserved[8];    /* zeros */
} ebbtide_options;

typedef struct ebbtide_stats {
  size_t page_size, budget_bytes;
  size_t available_bytes; /* the largest buffer that ebbtide_allocate() is sure to grant now */
  size_t used_bytes;      /* the addresses of live buffers */
  size_t resident_bytes, peak_resident_bytes, pinned_bytes;
  size_t cached_bytes, spilled_bytes, spill_read_bytes, spill_written_bytes;
  size_t reserved[8];
} ebbtide_stats;

ebbtide_status ebbtide_open(const ebbtide_options* options, ebbtide_device** device);
/* Finishes queued work and writes adopted buffers back. Even if that fails, it ends the device and
 * all its buffers, pins, streams, events and host memory. */
ebbtide_status ebbtide_close(ebbtide_device* device);
/* Waits for every stream. */
ebbtide_status ebbtide_synchronize(ebbtide_device* device);
ebbtide_status ebbtide_get_stats(ebbtide_device* device, ebbtide_stats* stats);
/* Gives idle pages and idle host memory back to the system. */
ebbtide_status ebbtide_trim(ebbtide_device* device);

/* Pooled host memory outside the budget, page-locked where the device's copies need that. Free it
 * only after the copies that use it have finished. */
ebbtide_status ebbtide_allocate_host(ebbtide_device* device, size_t size, void** memory);
ebbtide_status ebbtide_free_host(ebbtide_device* device, void* memory);

/* Buffers. */

/* The contents are undefined. Once it is freed, `stream` can reuse it at once; that may be NULL. */
ebbtide_status ebbtide_allocate(ebbtide_device* device, size_t size, ebbtide_stream* stream,
                                ebbtide_buffer** buffer);
/* The caller's memory takes the place of the lower tiers, and must outlive the buffer. Change it
 * only between the end of ebbtide_offload() and the buffer's next pin, copy or load. */
ebbtide_status ebbtide_adopt(ebbtide_device* device, void* memory, size_t size, bool writable,
                             ebbtide_buffer** buffer);
/* Refuses with EBBTIDE_INVALID until ebbtide_unpin() has been called for each of its pins. Queued
 * work may still use it: for that an adopted buffer waits, and is then written back. */
ebbtide_status ebbtide_free(ebbtide_buffer* buffer);
void* ebbtide_address(const ebbtide_buffer* buffer);
size_t ebbtide_size(const ebbtide_buffer* buffer);

/* Pins. */

typedef struct ebbtide_use {
  ebbtide_buffer* buffer;
  bool write;
  size_t offset;
  size_t size; /* 0 for the rest of the buffer */
} ebbtide_use;

/* Brings all the uses into memory and keeps them there, or none of them. To make room it offloads
 * other buffers, and waits for streams to end their pins. `stream` may be NULL. */
ebbtide_status ebbtide_pin_buffers(ebbtide_device* device, const ebbtide_use* uses, size_t count,
                                   ebbtide_stream* stream, ebbtide_pin** pin);
/* Ends the pin: at once, or when the work queued so far on its stream has finished. */
ebbtide_status ebbtide_unpin(ebbtide_pin* pin);

/* Streams and events. */

/* A point in a stream's work. It is a plain value, and stays valid until its device is closed. */
typedef struct ebbtide_event {
  ebbtide_device* device;
  uint64_t opaque[4];
} ebbtide_event;

/* On the host a stream is a thread with a queue. */
ebbtide_status ebbtide_create_stream(ebbtide_device* device, ebbtide_stream** stream);
/* For a CUstream or aclrtStream of your own, which must outlive the wrapper. */
ebbtide_status ebbtide_wrap_stream(ebbtide_device* device, void* handle, ebbtide_stream** stream);
/* Waits for its work first. Refuses with EBBTIDE_INVALID while it has pins to be unpinned. */
ebbtide_status ebbtide_destroy_stream(ebbtide_stream* stream);
/* The driver's stream, to launch kernels on. NULL on the host. */
void* ebbtide_stream_handle(const ebbtide_stream* stream);
/* Queues a task on a host stream. It must not throw. */
ebbtide_status ebbtide_submit(ebbtide_stream* stream, void (*task)(void*), void* argument);
/* These queue a copy, and pin the buffer until it is done. The host memory must last that long. */
ebbtide_status ebbtide_copy_to_device(ebbtide_stream* stream, ebbtide_buffer* to, size_t offset,
                                      const void* from, size_t size);
ebbtide_status ebbtide_copy_to_host(ebbtide_stream* stream, void* to, ebbtide_buffer* from,
                                    size_t offset, size_t size);
ebbtide_status ebbtide_record(ebbtide_stream* stream, ebbtide_event* event);
/* Makes the stream's later work wait for an event of the same device. The caller does not wait. */
ebbtide_status ebbtide_stream_wait(ebbtide_stream* stream, ebbtide_event event);
ebbtide_status ebbtide_query_event(ebbtide_event event, bool* done);
ebbtide_status ebbtide_wait_for_event(ebbtide_event event);

/* Moves.
 *
 * With a stream these return at once. The move comes after the work queued so far, there and on the
 * other streams that pin the buffer. `event` may be NULL, and otherwise marks the end of the move.
 * If a queued move fails, the device's next wait, finished query or close reports that.
 * With a NULL stream they wait for the same work, and for the move. */

/* Loads as much of the buffer as the budget has room for. */
ebbtide_status ebbtide_load(ebbtide_buffer* buffer, ebbtide_stream* stream, ebbtide_event* event);
/* These two refuse with EBBTIDE_INVALID while the buffer has pins to be unpinned. The first moves
 * it to a lower tier. The second saves it there and keeps it loaded. */
ebbtide_status ebbtide_offload(ebbtide_buffer* buffer, ebbtide_stream* stream,
                               ebbtide_event* event);
ebbtide_status ebbtide_write_back(ebbtide_buffer* buffer, ebbtide_stream* stream,
                                  ebbtide_event* event);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
