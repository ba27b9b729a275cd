#include "policy/replacement.hpp"

#include <cstdlib>

namespace ebbtide {
namespace {

constexpr int kLongestStreak = 120;
// Other streams' touches may come between two of one stream.
constexpr std::uint32_t kStreakGap = 24;
constexpr int kScorePerStep = 64;

bool is_hot_or_on_probation(const Page& page) {
  return page.queue() == Queue::kHot || page.queue() == Queue::kProbation;
}

}  // namespace

void Replacement::record_touch(Page& page, bool has_contents, std::size_t frames, bool is_sparse) {
  if (age(page) == 0 || page.queue() == Queue::kOpen) return;
  if (page.queue() == Queue::kFetched || page.queue() == Queue::kRequested || page.is_busy()) {
    wrong_guesses_ = std::max(wrong_guesses_ - 1, 0);
  }
  window_.record_touch(page, age(page), follower_.ticks(), frames, is_sparse);
  // Touches this close belong to one burst of use, and say nothing about the next.
  const bool same_burst = page.has_frame() && age(page) <= window_.size() + probation_size(frames);
  if (!has_contents || (!same_burst && page.queue() != Queue::kPinned)) {
    page.history.is_hot =
        !has_contents || page.queue() == Queue::kHot || deserves_to_stay(page, frames);
  }
  if (page.state() == State::kAttached && age(page) <= kStreakGap) return;
  extend_streak(page);
  page.history.touched_at = ++clock_;
}

bool Replacement::deserves_to_stay(const Page& page, std::size_t frames) {
  // While there is plenty of room, every page may stay.
  const std::size_t kept = pages_.size(Queue::kHot) + pages_.size(Queue::kOpen);
  const std::size_t left_for_probation = frames / 4 + 6;
  if (kept + left_for_probation < frames) return true;
  const Page* idlest = pages_.oldest(Queue::kHot);
  return idlest == nullptr || age(page) < age(*idlest);
}

bool Replacement::was_just_touched(PageIndex index) {
  return index < pages_.occupancy().pages_ever() && age(pages_[index]) <= kStreakGap;
}

void Replacement::extend_streak(Page& page) {
  const PageIndex index = pages_.index(page);
  int streak = 0;
  if (was_just_touched(index - 1)) {
    streak = std::min(std::max<int>(pages_[index - 1].history.streak, 0) + 1, kLongestStreak);
  } else if (was_just_touched(index + 1)) {
    streak = std::max(std::min<int>(pages_[index + 1].history.streak, 0) - 1, -kLongestStreak);
  }
  page.history.streak = static_cast<std::int8_t>(streak);
  if (page.state() != State::kSplit) {
    page.history.is_read_through =
        streak != 0 && pages_[streak > 0 ? index - 1 : index + 1].history.is_read_through;
  }
}

// Longer runs are read further ahead. The wrong guess at their end then matters less, and the disk
// is faster with several requests waiting. Where runs keep ending early, they must be longer to
// count.
int Replacement::read_ahead(const Page& page, std::size_t frames) const {
  const std::size_t length =
      std::max(std::abs(page.history.streak) - wrong_guesses_ / kScorePerStep, 0);
  const std::size_t usual = std::min(2 * length, std::clamp<std::size_t>(frames / 16, 1, 8));
  const auto depth = static_cast<int>(std::max(usual, std::min(length / 6, frames / 10)));
  return page.history.streak < 0 ? -depth : depth;
}

void Replacement::record_wrong_guess() {
  constexpr int kWrongGuess = 5, kMaxSteps = 6;
  if (follower_.is_trusted()) return;
  wrong_guesses_ = std::min(wrong_guesses_ + kWrongGuess, kMaxSteps * kScorePerStep);
}

Page* Replacement::next_to_hide() {
  return pages_.size(Queue::kOpen) >= window_.size() ? oldest_unprotected(Queue::kOpen) : nullptr;
}

Page* Replacement::victim(std::size_t frames, bool is_urgent) {
  if (Page* page = pages_.oldest(Queue::kOffloading)) return page;
  if (Page* page = pages_.oldest(Queue::kFetched);
      page != nullptr && is_wrong_guess(*page, frames)) {
    return page;
  }
  if (follower_.is_trusted() && pages_.size(Queue::kChosen) == 0) choose_furthest(frames);
  if (Page* page = oldest_unprotected(Queue::kChosen)) return page;
  if (pages_.size(Queue::kProbation) > probation_size(frames)) {
    if (Page* page = oldest_unprotected(Queue::kProbation)) return page;
  }
  for (const Queue queue : {Queue::kHot, Queue::kProbation, Queue::kOpen}) {
    if (Page* page = oldest_unprotected(queue)) return page;
  }
  return is_urgent ? pages_.oldest(Queue::kFetched) : nullptr;
}

// Rules pages out in the order of their next use, until only a batch is left, and chooses that. A
// free counts as a use, since a page that is about to be freed gives up its frame without a write.
void Replacement::choose_furthest(std::size_t frames) {
  const std::size_t batch = frames / 64 + 1;
  std::size_t left = pages_.size(Queue::kHot) + pages_.size(Queue::kProbation);
  if (left <= batch) return;
  ++search_;
  follower_.look_ahead(Journal::kMaxUses, [&](Address address, bool) {
    Page& page = pages_.at(address);
    if (is_hot_or_on_probation(page) &&
        std::exchange(page.history.last_search_that_kept_it, search_) != search_)
      --left;
    return left > batch;
  });
  // If the plan never uses these pages, take four batches, so that the full scan runs less often.
  std::size_t wanted = std::min(left, 4 * batch);
  for (const Queue queue : {Queue::kProbation, Queue::kHot}) {
    for (Page* page = pages_.oldest(queue); page != nullptr && wanted != 0;) {
      Page& candidate = *std::exchange(page, pages_.newer(*page));
      if (candidate.history.last_search_that_kept_it == search_ ||
          guard_.protects(pages_.index(candidate)))
        continue;
      pages_.enqueue(candidate, Queue::kChosen);
      --wanted;
    }
  }
}

Page* Replacement::oldest_unprotected(Queue queue) {
  Page* page = pages_.oldest(queue);
  while (page != nullptr && guard_.protects(pages_.index(*page))) page = pages_.newer(*page);
  return page;
}

}  // namespace ebbtide
