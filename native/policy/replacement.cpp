#include "policy/replacement.hpp"

#include <cstdlib>

namespace ebbtide {
namespace {

constexpr int kLongestStreak = 120;
// Other streams' touches may come between two of one stream.
constexpr std::uint32_t kStreakGap = 24;

bool is_resting(const Page& page) {
  return page.queue == Queue::kHot || page.queue == Queue::kProbation;
}

}  // namespace

void Policy::touch(Page& page, bool has_contents, std::size_t frames, bool is_sparse) {
  if (age(page) == 0 || page.queue == Queue::kOpen) return;
  window_.touch(page, age(page), follower_.ticks(), frames, is_sparse);
  // Touches this close belong to one burst of use, and say nothing about the next.
  const bool same_burst = page.has_frame() && age(page) <= window_.size() + probation_size(frames);
  if (!has_contents || (!same_burst && page.queue != Queue::kPinned)) {
    page.hot = !has_contents || page.queue == Queue::kHot || deserves_to_stay(page, frames);
  }
  if (page.state == State::kAttached && age(page) <= kStreakGap) return;
  extend_streak(page);
  page.stamp = ++clock_;
}

bool Policy::deserves_to_stay(const Page& page, std::size_t frames) {
  const std::size_t kept = table_.size(Queue::kHot) + table_.size(Queue::kOpen);
  if (kept + frames / 4 + 6 < frames) return true;
  const Page* idlest = table_.oldest(Queue::kHot);
  return idlest == nullptr || age(page) < age(*idlest);
}

bool Policy::was_just_touched(PageIndex index) {
  return index < occupancy_.pages_ever() && age(table_[index]) <= kStreakGap;
}

void Policy::extend_streak(Page& page) {
  const PageIndex index = table_.index(page);
  int streak = 0;
  if (was_just_touched(index - 1)) {
    streak = std::min(std::max<int>(table_[index - 1].streak, 0) + 1, kLongestStreak);
  } else if (was_just_touched(index + 1)) {
    streak = std::max(std::min<int>(table_[index + 1].streak, 0) - 1, -kLongestStreak);
  }
  page.streak = static_cast<std::int8_t>(streak);
}

// A wrong guess at a run's end wastes little of a long run, and the disk does better with a queue.
int Policy::read_ahead(const Page& page, std::size_t frames) const {
  const std::size_t length = std::abs(page.streak);
  const std::size_t usual = std::min(2 * length, std::clamp<std::size_t>(frames / 16, 1, 8));
  const auto depth = static_cast<int>(std::max(usual, std::min(length / 6, frames / 10)));
  return page.streak < 0 ? -depth : depth;
}

Page* Policy::next_to_close() {
  return table_.size(Queue::kOpen) >= window_.size() ? oldest_unfavoured(Queue::kOpen) : nullptr;
}

Page* Policy::victim(std::size_t frames, bool desperate) {
  if (Page* page = table_.oldest(Queue::kLeaving)) return page;
  if (Page* page = table_.oldest(Queue::kFetched); page != nullptr && is_stale(*page, frames)) {
    return page;
  }
  if (follower_.is_trusted() && table_.size(Queue::kChosen) == 0) choose_furthest(frames);
  if (Page* page = oldest_unfavoured(Queue::kChosen)) return page;
  if (table_.size(Queue::kProbation) > probation_size(frames)) {
    if (Page* page = oldest_unfavoured(Queue::kProbation)) return page;
  }
  for (const Queue queue : {Queue::kHot, Queue::kProbation, Queue::kOpen}) {
    if (Page* page = oldest_unfavoured(queue)) return page;
  }
  return desperate ? table_.oldest(Queue::kFetched) : nullptr;
}

// Crosses off resting pages in the order of their next use, until a batch is left. A free counts as
// a use: a page about to die will give up its frame without a write.
void Policy::choose_furthest(std::size_t frames) {
  const std::size_t batch = frames / 64 + 1;
  std::size_t left = table_.size(Queue::kHot) + table_.size(Queue::kProbation);
  if (left <= batch) return;
  ++search_;
  follower_.look_ahead(Journal::kMaxUses, [&](Address address, bool) {
    Page& page = table_.at(address);
    if (is_resting(page) && std::exchange(page.crossed_off, search_) != search_) --left;
    return left > batch;
  });
  // More are left if the plan has no use for them at all. That search was a long one.
  std::size_t wanted = std::min(left, 4 * batch);
  for (const Queue queue : {Queue::kProbation, Queue::kHot}) {
    for (Page* page = table_.oldest(queue); page != nullptr && wanted != 0;) {
      Page& candidate = *std::exchange(page, table_.newer(*page));
      if (candidate.crossed_off == search_ || favour_.covers(table_.index(candidate))) continue;
      table_.move(candidate, Queue::kChosen);
      --wanted;
    }
  }
}

Page* Policy::oldest_unfavoured(Queue queue) {
  Page* page = table_.oldest(queue);
  while (page != nullptr && favour_.covers(table_.index(*page))) page = table_.newer(*page);
  return page;
}

}  // namespace ebbtide
