// Turns a device's options into the sizes of its pages and tiers, and opens it.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "c_api/handles.hpp"

namespace ebbtide::c_api {
namespace {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// Each frame can take one of the kernel's mappings, and the hole beside it another.
std::size_t max_host_frames() {
  std::size_t mappings = 65530;
  if (const File file(std::fopen("/proc/sys/vm/max_map_count", "re"), std::fclose); file) {
    char text[32] = {};
    if (std::fgets(text, sizeof text, file.get()) != nullptr) {
      mappings = std::strtoul(text, nullptr, 10);
    }
  }
  return std::max<std::size_t>(mappings / 4, 1);
}

ebbtide_status choose_page_size(const ebbtide_options& options, const DriverTraits& traits,
                                std::size_t& page) {
  constexpr std::size_t kMinPages = 32;
  std::size_t smallest = traits.smallest_page_size;
  if (traits.host_addressable) {
    smallest = std::max(smallest, std::bit_ceil(options.budget / max_host_frames()));
  }
  page = options.page_size;
  if (page == 0) {
    page = std::max(traits.page_size, smallest);
    while (page > smallest && options.budget / page < kMinPages) page /= 2;
  }
  if (!std::has_single_bit(page) || page < smallest || page > kGiB) {
    return fail(EBBTIDE_INVALID, "page_size must be a power of two from " +
                                     std::to_string(smallest) + " to 1 GiB for this device and " +
                                     "budget, and is " + std::to_string(page));
  }
  if (options.budget >= page) return EBBTIDE_OK;
  return fail(EBBTIDE_INVALID, "the budget is " + std::to_string(options.budget) +
                                   " bytes, less than a page of " + std::to_string(page));
}

// `limit` is the size that was asked for, and receives the one that the file may reach.
ebbtide_status create_spill_file(const std::string& directory, File& file, std::size_t& limit) {
  std::string path = directory + "/ebbtide-XXXXXX";
  const int descriptor =
      directory.empty() ? (errno = ENOENT, -1) : mkostemp(path.data(), O_CLOEXEC);
  if (descriptor >= 0) {
    unlink(path.c_str());
    file.reset(fdopen(descriptor, "r+"));
    if (!file) close(descriptor);
  }
  struct statfs disk{};
  if (!file || fstatfs(descriptor, &disk) != 0) {
    return fail(EBBTIDE_FAILED, "cannot make a spill file in '" + directory +
                                    "': " + std::generic_category().message(errno));
  }
  if (disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC) {
    return fail(EBBTIDE_INVALID, "'" + directory + "' is in RAM, so spilling there would free no " +
                                     "memory; point spill_dir at a directory on a real disk");
  }
  const bool knows_size = disk.f_blocks != 0;  // some network file systems do not
  const std::size_t block = disk.f_bsize;
  if (limit == 0) limit = std::min(256 * kGiB, knows_size ? disk.f_bavail * block : SIZE_MAX);
  if (knows_size) limit = std::min(limit, disk.f_blocks * block);
  // Writing past this limit would end the process with SIGXFSZ.
  if (rlimit largest{}; getrlimit(RLIMIT_FSIZE, &largest) == 0) {
    limit = std::min<std::size_t>(limit, largest.rlim_cur);
  }
  return EBBTIDE_OK;
}

ebbtide_status open(ebbtide_device& device, const ebbtide_options& options) {
  constexpr std::size_t kMaxSlots = std::size_t{1} << 22;
  std::size_t free = 0, installed = 0;
  EBBTIDE_REQUIRE(report(device, device.core.driver().capacity(free, installed)));
  if (options.budget > installed) {
    return fail(EBBTIDE_INVALID, "the budget is " + std::to_string(options.budget) +
                                     " bytes, but " + device.name + " has only " +
                                     std::to_string(installed));
  }
  DeviceConfig config{.budget = options.budget, .host_cache_bytes = options.host_cache};
  EBBTIDE_REQUIRE(choose_page_size(options, device.core.driver().traits(), config.page_size));
  File spill(nullptr, std::fclose);
  std::string path;
  if (options.spill_dir != nullptr) {
    config.spill_bytes = options.spill_limit;
    EBBTIDE_REQUIRE(create_spill_file(options.spill_dir, spill, config.spill_bytes));
    config.spill_bytes = std::min(config.spill_bytes, kMaxSlots * config.page_size);
    path = "/proc/self/fd/" + std::to_string(fileno(spill.get()));
    config.spill_path = path.c_str();
  }
  const Status opened = device.core.open(config);
  if (opened.ok()) return EBBTIDE_OK;
  return fail(EBBTIDE_FAILED,
              "cannot open " + device.name + ": " + device.core.driver().describe(opened));
}

}  // namespace
}  // namespace ebbtide::c_api

using namespace ebbtide::c_api;

ebbtide_status ebbtide_open(const ebbtide_options* options, ebbtide_device** device) {
  if (options == nullptr || device == nullptr) return enter(nullptr);
  if (std::ranges::any_of(options->reserved, std::identity{})) {
    return fail(EBBTIDE_INVALID, "the options' reserved fields are not zero; start from all zeros");
  }
  const std::string kind = options->kind != nullptr ? options->kind : "host";
  const std::string name = "'" + kind + ":" + std::to_string(options->index) + "'";
  std::string why;
  std::unique_ptr<ebbtide::Driver> driver = ebbtide::open_driver(kind, options->index, why);
  // A driver that comes with a warning stands in for the one that was asked for.
  if (driver == nullptr || !why.empty()) {
    return fail(EBBTIDE_FAILED, "cannot open " + name + ": " + why.substr(0, why.find("; using")));
  }
  auto opened = std::make_unique<ebbtide_device>(std::move(driver), name);
  EBBTIDE_REQUIRE(open(*opened, *options));
  *device = opened.release();
  return EBBTIDE_OK;
}
