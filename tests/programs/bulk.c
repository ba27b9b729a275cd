// Buffers and blocked calls that outweigh the smallest budget. These run under a kernel limit.
#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "harness.h"

enum { kSize = 80 * MIB + 13 };

CASE(files) {
  const int file = pattern_file("data", kSize);
  char* buffer = block(kSize);
  CHECK(read(file, buffer, kSize) == kSize);
  FILE* stream = fopen("data", "w");
  CHECK(fwrite(buffer, kSize, 1, stream) == 1 && fclose(stream) == 0);
  CHECK(lseek(file, 0, SEEK_SET) == 0 && yields_pattern(file, kSize));
}

static int ends[2];

static void* send_it(void* from) { return (void*)(intptr_t)(write(ends[1], from, kSize) == kSize); }

CASE(sockets) {
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  const pthread_t sender = spawn(send_it, fill(block(kSize), kSize));
  char control[64];
  struct iovec to = {block(kSize), kSize};
  struct msghdr message = {
      .msg_iov = &to, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  CHECK(recvmsg(ends[0], &message, MSG_WAITALL) == kSize && join(sender));
  CHECK(has_pattern(to.iov_base, kSize, 0));

  CHECK(pipe(ends) == 0);
  const ssize_t lent = vmsplice(ends[1], &to, 1, 0);
  CHECK(lent > 0 && yields_pattern(ends[0], lent));
}

CASE(a_private_mapping) {
  char* start =
      mmap(NULL, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE, pattern_file("data", kSize), 0);
  for (size_t at = 0; at < kSize; at += 4 * KIB) start[at] = 0;
  for (size_t at = 0; at + 4 * KIB <= kSize; at += 4 * KIB) {
    CHECK(start[at] == 0 && has_pattern(start + at + 1, 100, at + 1));
  }
}

enum { kSleepers = 48, kShare = 2 * MIB };

struct sleeper {
  atomic_int id;
  char* buffer;
  int ends[2];
  pthread_t thread;
};

static void* await_data(void* raw) {
  struct sleeper* self = raw;
  self->id = gettid();
  CHECK(read(self->ends[0], self->buffer, kShare) == 1 && self->buffer[0] == 'x');
  return NULL;
}

static void* await_word(void* raw) {
  struct sleeper* self = raw;
  self->id = gettid();
  CHECK(syscall(SYS_futex, self->buffer + kShare / 2, FUTEX_WAIT_PRIVATE, 0, NULL) == 0);
  return NULL;
}

static struct sleeper* put_to_sleep(void* (*body)(void*), long call) {
  static struct sleeper sleepers[kSleepers];
  for (struct sleeper* each = sleepers; each < sleepers + kSleepers; ++each) {
    *each = (struct sleeper){.buffer = calloc(kShare, 1)};
    CHECK(pipe(each->ends) == 0);
    each->thread = spawn(body, each);
    await_call(&each->id, call);
  }
  free(out_pattern(MIB));
  return sleepers;
}

CASE(blocked_readers) {
  struct sleeper* sleepers = put_to_sleep(await_data, SYS_read);
  for (struct sleeper* each = sleepers; each < sleepers + kSleepers; ++each) {
    CHECK(write(each->ends[1], "x", 1) == 1);
    join(each->thread);
  }
}

CASE(blocked_waiters) {
  struct sleeper* sleepers = put_to_sleep(await_word, SYS_futex);
  for (struct sleeper* each = sleepers; each < sleepers + kSleepers; ++each) {
    CHECK(syscall(SYS_futex, each->buffer + kShare / 2, FUTEX_WAKE_PRIVATE, 1) == 1);
    join(each->thread);
  }
}

SCENE(lazy_zeros) {
  const size_t size = 8192 * MIB;
  char* zeros = calloc(size, 1);
  CHECK(zeros != NULL);
  for (size_t at = 0; at < size; at += MIB) CHECK(zeros[at] == 0);
  zeros[size / 2] = 1;
  CHECK(is_all(zeros + size / 2 + 1, 8 * MIB, 0));
}
