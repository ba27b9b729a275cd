// Bulk data on its way to and from the kernel.
#include <aio.h>
#include <netinet/in.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "harness.h"

// More than one call may pin under --torture, and no multiple of anything.
enum { kSize = 600 * KIB + 13, kHalf = kSize / 2, kDatagram = 60000 };

ssize_t __read_chk(int, void*, size_t, size_t);
ssize_t __pread_chk(int, void*, size_t, off_t, size_t);
size_t __fread_chk(void*, size_t, size_t, size_t, FILE*);

// Three parts, one of them empty, in a list that is paged out too.
static struct iovec* parts_of(char* start, size_t size) {
  struct iovec parts[] = {{start, size / 2}, {NULL, 0}, {start + size / 2, size - size / 2}};
  return out_copy(parts, sizeof parts);
}

#define READS(call)                                      \
  do {                                                   \
    char* to = out_zeros(kSize);                         \
    CHECK(lseek(file, 0, SEEK_SET) == 0);                \
    CHECK((call) == kSize && has_pattern(to, kSize, 0)); \
    free(to);                                            \
  } while (0)

#define WRITES(call)                                                     \
  do {                                                                   \
    char* from = out_pattern(kSize);                                     \
    CHECK(ftruncate(file, 0) == 0 && lseek(file, 0, SEEK_SET) == 0);     \
    CHECK((call) == kSize && lseek(file, 0, SEEK_END) == kSize);         \
    CHECK(lseek(file, 0, SEEK_SET) == 0 && yields_pattern(file, kSize)); \
    free(from);                                                          \
  } while (0)

CASE(read_family) {
  const int file = pattern_file("data", kSize);
  READS(read(file, to, kSize));
  READS(__read_chk(file, to, kSize, kSize));
  READS(pread(file, to, kSize, 0));
  READS(pread64(file, to, kSize, 0));
  READS(__pread_chk(file, to, kSize, 0, kSize));
  READS(readv(file, parts_of(to, kSize), 3));
  READS(preadv(file, parts_of(to, kSize), 3, 0));
  READS(preadv2(file, parts_of(to, kSize), 3, -1, 0));
  READS(syscall(SYS_read, file, to, kSize));
  READS(syscall(SYS_pread64, file, to, kSize, 0L));
  READS(syscall(SYS_readv, file, parts_of(to, kSize), 3));
  READS(syscall(SYS_preadv2, file, parts_of(to, kSize), 3, 0L, 0L, 0));
}

CASE(write_family) {
  const int file = pattern_file("data", 0);
  WRITES(write(file, from, kSize));
  WRITES(pwrite(file, from, kSize, 0));
  WRITES(pwrite64(file, from, kSize, 0));
  WRITES(writev(file, parts_of(from, kSize), 3));
  WRITES(pwritev(file, parts_of(from, kSize), 3, 0));
  WRITES(pwritev2(file, parts_of(from, kSize), 3, -1, 0));
  WRITES(syscall(SYS_write, file, from, kSize));
  WRITES(syscall(SYS_pwritev, file, parts_of(from, kSize), 3, 0L, 0L));
}

CASE(read_into_clean_pages_and_lazy_zeros) {
  const int file = pattern_file("data", kSize);
  char* buffers[] = {out_zeros(kSize), calloc(kSize, 1)};
  for (size_t index = 0; index < COUNT(buffers); ++index) {
    CHECK(is_all(buffers[index], kSize, 0));  // in memory now, but read-only
    CHECK(pread(file, buffers[index], kSize, 0) == kSize);
    CHECK(has_pattern(page_out(buffers[index], kSize), kSize, 0));
  }
}

CASE(ends_and_errors_are_the_kernels) {
  const int file = pattern_file("data", kHalf);
  char* to = out_zeros(kSize);
  errno = EDOM;
  CHECK(pread(file, to, kSize, 7) == kHalf - 7 && errno == EDOM);
  CHECK(has_pattern(to, kHalf - 7, 7) && is_all(to + kHalf - 7, kSize - kHalf + 7, 0));
  CHECK(pread(file, to, kSize, kHalf) == 0 && read(file, to, 0) == 0);
  FAILS(read(-1, to, kSize), EBADF);
  FAILS(pread(file, to, kSize, -1), EINVAL);
  FAILS(write(open("/dev/full", O_WRONLY), to, kSize), ENOSPC);
  CHECK(read(open("/dev/zero", O_RDONLY), page_out(to, kSize), kSize) == kSize);
  CHECK(is_all(to, kSize, 0));
}

CASE(random_bytes) {
  char* to = out_zeros(kSize);
  CHECK(getrandom(to, kSize, 0) == kSize && !is_all(to + kSize - 16, 16, 0));
  to = out_zeros(kSize);
  CHECK(syscall(SYS_getrandom, to, kSize, 0) == kSize && !is_all(to + kSize - 16, 16, 0));
  to = out_zeros(256);
  CHECK(getentropy(to, 256) == 0 && !is_all(to, 256, 0));
#if __GLIBC_PREREQ(2, 36)
  to = out_zeros(kSize);
  arc4random_buf(to, kSize);
  CHECK(!is_all(to + kSize - 16, 16, 0));
#endif
}

static int closed(FILE* stream, int result) { return fclose(stream) == 0 ? result : -1; }

static char* as_text(char* from) {
  char* text = memcpy(block(kSize + 1), from, kSize);
  text[kSize] = '\0';
  return page_out(text, kSize);
}

CASE(stdio_family) {
  const int file = pattern_file("data", kSize);
  FILE* stream;
#define WITH_STREAM(mode, call) (stream = fopen("data", mode), closed(stream, (call)))
  READS(WITH_STREAM("r", fread(to, 1, kSize, stream)));
  READS(WITH_STREAM("r", fread_unlocked(to, kSize, 1, stream) * kSize));
  READS(WITH_STREAM("r", __fread_chk(to, kSize, 1, kSize, stream)));
  WRITES(WITH_STREAM("w", fwrite(from, 1, kSize, stream)));
  WRITES(WITH_STREAM("w", fwrite_unlocked(from, kSize, 1, stream) * kSize));
  WRITES(WITH_STREAM("w", fputs(as_text(from), stream) >= 0 ? kSize : -1));
  WRITES(WITH_STREAM("w", fprintf(stream, "%.0s%s", "", as_text(from))));
  WRITES(WITH_STREAM("w", fprintf(stream, "%2$.*1$s", kSize, from)));
  WRITES(dprintf(file, "%s", as_text(from)));
}

CASE(stdio_item_by_item) {
  pattern_file("data", 1003);
  char* to = out_zeros(1008);
  FILE* stream = fopen("data", "r");
  size_t done = 0;
  while (fread(to + done, 8, 1, stream) == 1) done += 8;
  CHECK(done == 1000 && feof(stream) && has_pattern(to, 1003, 0) && is_all(to + 1003, 5, 0));
  page_out(to, 1008);
  stream = fopen("copy", "w");
  setbuf(stream, NULL);
  for (done = 0; done < 1000; done += 8) CHECK(fwrite(to + done, 4, 2, stream) == 2);
  CHECK(yields_pattern(open("copy", O_RDONLY), 1000));
}

CASE(stdio_buffer_in_a_block) {
  const int file = pattern_file("data", 0);
  FILE* stream = fopen("data", "w");
  char* buffer = out_zeros(64 * KIB);
  CHECK(setvbuf(stream, buffer, _IOFBF, 64 * KIB) == 0);
  for (size_t at = 0; at < 1000; ++at) fputc(pattern_at(at), stream);
  press_out(buffer, 64 * KIB, 16);  // it leaves only where calls are trapped
  CHECK(fclose(stream) == 0 && yields_pattern(file, 1000));
}

static int ends[2];

static void* drain(void* size) { return (void*)yields_pattern(ends[0], (size_t)size); }
static void* feed(void* from) { return (void*)(intptr_t)(send(ends[1], from, kSize, 0) == kSize); }

CASE(pipes) {
  CHECK(pipe(ends) == 0);
  char* from = out_pattern(kSize);
  pthread_t reader = spawn(drain, (void*)kSize);
  CHECK(write(ends[1], from, kSize) == kSize && join(reader));

  // A read returns what is there, and waits for no more.
  char* to = out_zeros(kSize);
  CHECK(write(ends[1], from, 100) == 100);
  CHECK(read(ends[0], to, kSize) == 100 && has_pattern(to, 100, 0));

  // The pipe keeps the pages that it is given.
  CHECK(vmsplice(ends[1], parts_of(page_out(from, kSize), 32 * KIB), 3, 0) == 32 * KIB);
  page_out(from, kSize);
  CHECK(yields_pattern(ends[0], 32 * KIB));
}

CASE(stream_sockets) {
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  char* from = out_pattern(kSize);
  char* to = out_zeros(kSize);
  pthread_t other = spawn(feed, from);
  CHECK(recv(ends[0], to, kSize, MSG_WAITALL) == kSize && has_pattern(to, kSize, 0) && join(other));

  other = spawn(drain, (void*)kSize);
  struct iovec* parts = parts_of(page_out(from, kSize), kSize);
  CHECK(sendmsg(ends[1], OUT_VALUE(struct msghdr, .msg_iov = parts, .msg_iovlen = 3), 0) == kSize);
  CHECK(join(other));

  to = out_zeros(kSize);
  FAILS(recv(ends[0], to, kSize, MSG_DONTWAIT), EAGAIN);
  CHECK(send(ends[1], from, 100, 0) == 100);
  CHECK(recv(ends[0], to, kSize, MSG_PEEK) == 100 && recv(ends[0], to + 100, 200, 0) == 100);
  CHECK(has_pattern(to, 100, 0) && has_pattern(to + 100, 100, 0));
}

CASE(datagrams) {
  const int both = socket(AF_INET, SOCK_DGRAM, 0);
  struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof own;
  CHECK(bind(both, out_copy(&own, size), size) == 0 && getsockname(both, (void*)&own, &size) == 0);
  for (int count = 0; count < 2; ++count) {
    CHECK(sendto(both, out_pattern(kDatagram), kDatagram, 0, out_copy(&own, size), size) ==
          kDatagram);
  }
  char* to = out_zeros(kSize);
  struct sockaddr_in* sender = OUT(struct sockaddr_in);
  CHECK(recvfrom(both, to, kSize, 0, (void*)sender, OUT_VALUE(socklen_t, size)) == kDatagram);
  CHECK(has_pattern(to, kDatagram, 0) && sender->sin_port == own.sin_port);
  to = out_zeros(kSize);
  CHECK(recv(both, to, 100, MSG_TRUNC) == kDatagram && has_pattern(to, 100, 0) && to[100] == 0);
}

CASE(batches_of_datagrams) {
  CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0);
  struct mmsghdr sent[2], received[3];
  char* to[3];
  for (int index = 0; index < 3; ++index) {
    to[index] = out_zeros(kDatagram);
    received[index].msg_hdr =
        (struct msghdr){.msg_iov = parts_of(to[index], kDatagram), .msg_iovlen = 3};
  }
  for (int index = 0; index < 2; ++index) {
    sent[index].msg_hdr =
        (struct msghdr){.msg_iov = parts_of(out_pattern(kDatagram), 900 + index), .msg_iovlen = 3};
  }
  CHECK(sendmmsg(ends[1], out_copy(sent, sizeof sent), 2, 0) == 2);
  struct mmsghdr* list = out_copy(received, sizeof received);
  CHECK(recvmmsg(ends[0], list, 3, MSG_WAITFORONE, NULL) == 2);
  CHECK(list[0].msg_len == 900 && list[1].msg_len == 901 && has_pattern(to[1], 901, 0));
}

static void* receive_descriptors(void* unused) {
  const size_t room = CMSG_SPACE(4 * sizeof(int));
  char* to = out_zeros(kSize);
  intptr_t descriptors = 0;
  for (size_t done = 0; done < kSize;) {
    struct msghdr message = {.msg_iov = parts_of(to + done, kSize - done),
                             .msg_iovlen = 3,
                             .msg_control = out_zeros(room),
                             .msg_controllen = room};
    const ssize_t got = recvmsg(ends[0], &message, MSG_WAITALL);
    CHECK(got > 0 && message.msg_flags == 0);
    done += got;
    if (message.msg_controllen == 0) continue;
    CHECK(yields_pattern(*(int*)CMSG_DATA(CMSG_FIRSTHDR(&message)), 100));
    ++descriptors;
  }
  CHECK(has_pattern(to, kSize, 0));
  return (void*)descriptors;
}

CASE(a_descriptor_is_passed_once) {
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  const size_t room = CMSG_SPACE(sizeof(int));
  struct cmsghdr* control = out_zeros(room);
  *control = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  *(int*)CMSG_DATA(control) = pattern_file("data", 100);
  const struct msghdr message = {.msg_iov = parts_of(out_pattern(kSize), kSize),
                                 .msg_iovlen = 3,
                                 .msg_control = page_out(control, room),
                                 .msg_controllen = room};
  const pthread_t receiver = spawn(receive_descriptors, NULL);
  CHECK(sendmsg(ends[1], &message, 0) == kSize && join(receiver) == (void*)1);
}

CASE(between_processes) {
  static char theirs[kSize];
  const struct iovec list[] = {{fill(theirs, kSize), 1000}, {theirs + 1000, kSize - 1000}};
  char* ours = out_zeros(kSize);
  const ssize_t got =
      process_vm_readv(getpid(), parts_of(ours, kSize), 3, out_copy(list, sizeof list), 2, 0);
  if (got < 0 && (errno == EPERM || errno == ENOSYS)) return;  // a container's policy
  CHECK(got == kSize && has_pattern(ours, kSize, 0));
  memset(theirs, 0, kSize);
  CHECK(process_vm_writev(getpid(), parts_of(page_out(ours, kSize), kSize), 3, list, 2, 0) ==
        kSize);
  CHECK(has_pattern(theirs, kSize, 0));
}

static ssize_t finish(struct aiocb* request) {
  while (aio_error(request) == EINPROGRESS) usleep(1000);
  return aio_return(request);
}

CASE(posix_asynchronous_io) {
  const int file = pattern_file("data", kSize);
  char* to = out_zeros(kSize);
  struct aiocb* request = OUT_VALUE(struct aiocb, .aio_fildes = file, .aio_buf = to,
                                    .aio_nbytes = kSize, .aio_sigevent.sigev_notify = SIGEV_NONE);
  CHECK(aio_read(request) == 0 && finish(request) == kSize && has_pattern(to, kSize, 0));
  request = OUT_VALUE(struct aiocb, .aio_fildes = file, .aio_sigevent.sigev_notify = SIGEV_NONE);
  CHECK(aio_fsync(O_SYNC, request) == 0);
  check_stays(request, sizeof *request);  // libc's helper thread cannot take a fault
  CHECK(finish(request) == 0);
}
