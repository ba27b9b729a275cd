// Decides which budget is in force while calls that change it overlap: the newest request that has
// not failed. The device's lock guards it.
#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <map>

namespace ebbtide {

class BudgetRequests {
 public:
  using Id = std::uint64_t;

  Id add(std::size_t bytes) {
    requests_[++last_id_] = bytes;
    return last_id_;
  }
  // No older request can come back into force once this one has succeeded.
  void succeeded(Id id) { requests_.erase(requests_.begin(), requests_.lower_bound(id)); }
  void failed(Id id) { requests_.erase(id); }

  std::size_t in_force() const {
    assert(!requests_.empty());
    return requests_.rbegin()->second;
  }

 private:
  std::map<Id, std::size_t> requests_;  // the last that succeeded, and the newer ones under way
  Id last_id_ = 0;
};

}  // namespace ebbtide
