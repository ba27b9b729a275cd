#include "residency/policy.hpp"

namespace ebbtide {
namespace {

constexpr int kLongestStreak = 16;
// Other streams' touches may come between two of one stream.
constexpr std::uint32_t kStreakGap = 24;

}  // namespace

void Policy::touch(Page& page, bool has_contents, std::size_t frames) {
  if (age(page) == 0 || page.queue == Queue::kHot) return;
  // Within probation, touches belong to one burst of use, and say nothing about the next.
  if (page.queue != Queue::kProbation && page.queue != Queue::kPinned) {
    page.hot = !has_contents || page.queue == Queue::kWatched || deserves_to_stay(page, frames);
  }
  if (page.state == State::kAttached && age(page) <= kStreakGap) return;
  extend_streak(page);
  page.stamp = ++clock_;
}

bool Policy::deserves_to_stay(const Page& page, std::size_t frames) {
  const std::size_t hot = table_.size(Queue::kHot) + table_.size(Queue::kWatched);
  if (hot + 3 * probation_size(frames) < frames) return true;
  const Page* idlest = table_.oldest(Queue::kWatched);
  if (idlest == nullptr) idlest = table_.oldest(Queue::kHot);
  return idlest == nullptr || age(page) < age(*idlest);
}

void Policy::extend_streak(Page& page) {
  const PageIndex index = table_.index(page);
  const auto just_touched = [&](PageIndex neighbour) {
    return neighbour < occupancy_.pages_ever() && age(table_[neighbour]) <= kStreakGap &&
           table_[neighbour].queue != Queue::kWatched;
  };
  int streak = 0;
  if (just_touched(index - 1)) {
    streak = std::min(std::max<int>(table_[index - 1].streak, 0) + 1, kLongestStreak);
  } else if (just_touched(index + 1)) {
    streak = std::max(std::min<int>(table_[index + 1].streak, 0) - 1, -kLongestStreak);
  }
  page.streak = static_cast<std::int8_t>(streak);
}

int Policy::read_ahead(const Page& page, std::size_t frames) const {
  const int deepest = static_cast<int>(std::clamp<std::size_t>(frames / 16, 1, 8));
  return std::clamp(2 * page.streak, -deepest, deepest);
}

Page* Policy::next_to_watch(std::size_t frames) {
  return table_.size(Queue::kHot) > frames / 4 + 4 ? oldest_unfavoured(Queue::kHot) : nullptr;
}

Page* Policy::victim(std::size_t frames, bool desperate) {
  if (Page* page = table_.oldest(Queue::kLeaving)) return page;
  if (Page* page = table_.oldest(Queue::kFetched); page != nullptr && is_stale(*page, frames)) {
    return page;
  }
  if (table_.size(Queue::kProbation) > probation_size(frames)) {
    if (Page* page = oldest_unfavoured(Queue::kProbation)) return page;
  }
  for (const Queue queue : {Queue::kWatched, Queue::kHot, Queue::kProbation}) {
    if (Page* page = oldest_unfavoured(queue)) return page;
  }
  return desperate ? table_.oldest(Queue::kFetched) : nullptr;
}

Page* Policy::oldest_unfavoured(Queue queue) {
  Page* page = table_.oldest(queue);
  while (page != nullptr && favour_.covers(table_.index(*page))) page = table_.newer(*page);
  return page;
}

}  // namespace ebbtide
