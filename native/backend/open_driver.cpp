#include "backend/host_driver.hpp"

namespace ebbtide {

std::unique_ptr<Driver> open_driver(std::string_view kind, int index, std::string& why) {
  if (kind == "host" && index == 0) return std::make_unique<HostDriver>();
  why = "there is no such device";
  return nullptr;
}

}  // namespace ebbtide
