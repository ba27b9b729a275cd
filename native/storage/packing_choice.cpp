#include "storage/packing_choice.hpp"

#include <algorithm>

namespace ebbtide {

Packing PackingChoice::choose(const Codecs& codecs, SubpageBatch& batch,
                              std::span<const SubpageBatch::Item> samples, PackingGoal goal) {
  const std::size_t choice = choices_++;
  const auto largest = static_cast<std::uint16_t>(goal.largest_entry);
  if (goal.is_forced) {
    const Encoding encoding = kEncodings[choice % kEncodings.size()];
    return can_encode(codecs, encoding) ? Packing{encoding, largest} : Packing{};
  }
  const auto plain_size = static_cast<double>(batch.subpage_size());
  Packing best;
  double best_saving = goal.disk_time;
  for (std::size_t method = 0; method < kEncodings.size(); ++method) {
    const Encoding encoding = kEncodings[method];
    const bool is_slower_codec = encoding == Encoding::kZstd;
    if (is_slower_codec && best.encoding != Encoding::kRaw && !goal.is_memory_scarce) break;
    // Now and then a hopeless method is tried anyway, to keep its time current.
    const bool is_hopeless = codec_time(encoding) >= 0.9 * goal.disk_time && choice % 32 != 0;
    if (is_hopeless || !can_encode(codecs, encoding)) continue;
    double size = 0;
    for (const SubpageBatch::Item& sample : samples) {
      const sys::Nanoseconds start = sys::now();
      const std::size_t packed = batch.pack(sample, {encoding, largest});
      // What does not shrink is passed over quickly, and says nothing about the time.
      if (packed != 0) times_[method].add(sys::now() - start);
      size += packed != 0 ? static_cast<double>(packed) : plain_size;
    }
    size /= static_cast<double>(samples.size());
    const double gain = goal.disk_time - codec_time(encoding);
    const double saving = plain_size / size * gain;
    if (size > largest || saving <= best_saving) continue;
    best_saving = saving;
    const double max_size = std::min<double>(largest, plain_size * gain / goal.disk_time);
    best = {encoding, static_cast<std::uint16_t>(max_size)};
  }
  return best;
}

double PackingChoice::codec_time(Encoding encoding) const {
  const std::size_t method = std::ranges::find(kEncodings, encoding) - kEncodings.begin();
  return kWithDecompression * static_cast<double>(times_[method].value());
}

}  // namespace ebbtide
