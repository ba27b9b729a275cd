#include <fcntl.h>
#include <sys/syscall.h>

#include <thread>
#include <vector>

#include "ledger/account.hpp"
#include "ledger/admission.hpp"
#include "support/traced_child.hpp"

namespace ebbtide {
namespace {

constexpr std::int64_t kPage = 64 * kKiB;
constexpr std::uint32_t kIds = 16;

struct Job {
  Job() {
    JobSettings settings;
    settings.max_budget = kIds * kPage;
    settings.page_size = kPage;
    settings.rows = 4;
    settings.slots = settings.shares = kIds;
    REQUIRE(ledger.create(settings).ok());
    REQUIRE(account.open().ok());
  }

  // Everything that outlives a process.
  std::vector<char> image() {
    std::vector<char> bytes(8 * kKiB);
    bytes.resize(ledger.file().call(SYS_pread64, bytes.data(), bytes.size(), 0));
    return bytes;
  }
  void restore(const std::vector<char>& bytes) {
    ledger.file().call(SYS_pwrite64, bytes.data(), bytes.size(), 0);
  }

  Ledger ledger;
  Account account{ledger};
};

template <class Claim>
std::vector<std::uint32_t> claim_all(Claim claim) {
  std::vector<std::uint32_t> ids;
  while (const auto id = claim()) ids.push_back(*id);
  return ids;
}

// The survivor holds id 0 of each kind. All the other ids must be free, and that one must not.
void check_that_only_the_survivor_is_left(Job& job) {
  Ledger& ledger = job.ledger;
  const RowIndex row = job.account.index();
  ledger.reap(row);
  CHECK(ledger.slot_is_private(0));
  CHECK(ledger.share_is_private(0));
  CHECK(ledger.promised_page_is_private(0));
  CHECK(ledger.resident_bytes() == kPage);
  CHECK(promised_bytes(ledger) == kPage);
  CHECK(ledger.totals().shares_leaving == (ledger.is_leaving(0) ? 1 : 0));
  // A copy that was offered belongs to the shared frame, and goes with it.
  CHECK(ledger.totals().slots.claimed == (ledger.has_copy(0) ? 2 : 1));
  ledger.release_share(row, 0);
  CHECK(ledger.totals().shares_leaving == 0);
  CHECK(claim_all([&] { return ledger.claim_slot(row); }).size() == kIds - 1);
  CHECK(claim_all([&] { return ledger.claim_share(row); }).size() == kIds);
  CHECK(claim_all([&] { return ledger.claim_promised_page(row); }).size() == 2 * kIds - 1);
}

// Every kind of update, on inherited ids and on new ones.
bool use_the_ledger(Job& job) {
  Ledger& ledger = job.ledger;
  const RowIndex row = job.account.index();
  Admission admission(ledger, job.account.row(), 0);
  if (admission.ask(kPage) != Admission::Verdict::kGranted) return false;
  admission.change(kPage);
  const auto slot = ledger.claim_slot(row);
  const auto share = ledger.claim_share(row);
  const auto page = ledger.claim_promised_page(row);
  if (!slot || !share || !page || !job.account.try_charge(0)) return false;
  for (const Share leaving : {Share{0}, *share}) {
    ledger.mark_leaving(row, leaving);
    ledger.offer_copy(row, leaving, {*slot, 1});
  }
  ledger.release_slot(row, *slot);
  if (ledger.take_copy(row, *share).slot != *slot || !job.account.take_child_row().ok())
    return false;
  job.account.open_child_row(0);
  job.account.leave_child_row();
  ledger.release_share(row, *share);
  ledger.release_promised_page(row, *page);
  ledger.release_slot(row, 0);
  ledger.release_share(row, 0);
  ledger.release_promised_page(row, 0);
  return true;
}

// Runs `work` in a forked row one instruction at a time. Returns each state that the ledger passed
// through, which is what a death at that instruction would have left.
template <class Work>
std::vector<std::vector<char>> states_during(Job& job, Work work) {
  const RowIndex row = job.account.index();
  REQUIRE(job.ledger.claim_slot(row) == 0);
  REQUIRE(job.ledger.claim_share(row) == 0);
  REQUIRE(job.ledger.claim_promised_page(row) == 0);
  REQUIRE(job.account.take_child_row().ok());
  job.account.open_child_row(0);
  TracedChild child([&] { job.account.become_child(); }, [&] { return work(job); });
  job.account.leave_child_row();
  std::vector<std::vector<char>> states{job.image()};
  while (child.run_one_instruction()) {
    if (std::vector<char> state = job.image(); state != states.back()) states.push_back(state);
  }
  REQUIRE(child.has_succeeded());
  return states;
}

TEST_CASE("a process that dies at any instruction leaks no id and frees none of another's" *
          doctest::skip(!TracedChild::is_allowed())) {
  Job job;
  const auto states = states_during(job, use_the_ledger);
  CHECK(states.size() > 80);
  for (std::size_t step = 0; step < states.size(); ++step) {
    CAPTURE(step);
    job.restore(states[step]);
    check_that_only_the_survivor_is_left(job);
  }
}

TEST_CASE("a living row is never cleared, and a full ledger refuses another") {
  Job job;
  std::array<Descriptor, 4> locks;
  RowIndex row = 0;
  for (Descriptor& lock : locks) {
    REQUIRE(lock.reopen(job.ledger.file(), O_RDWR) == 0);
    const Status status = job.ledger.take_row(lock, row);
    CHECK(status.error == (&lock == &locks.back() ? EUSERS : 0));
    if (status.ok()) CHECK(job.ledger.claim_slot(row));
  }
  job.ledger.reap(job.account.index());
  CHECK(job.ledger.totals().slots.claimed == 3);
  locks[0].close();
  CHECK(job.ledger.take_row(locks.back(), row).ok());
  CHECK(job.ledger.totals().slots.claimed == 2);
}

TEST_CASE("room that is left to the page cache takes frames, and refuses no block") {
  Job job;
  job.ledger.totals().code_room_bytes = kIds / 2 * kPage;
  CHECK(job.account.job_frames_left() == kIds / 2);
  Admission admission(job.ledger, job.account.row(), 0);
  CHECK(admission.ask(2 * kIds * kPage) == Admission::Verdict::kGranted);
}

TEST_CASE("of two rows that ask at once for more than half, exactly one is granted") {
  Job job;
  REQUIRE(job.account.take_child_row().ok());
  for (int round = 0; round < 300; ++round) {
    std::atomic<int> ready = 0, granted = 0, decided = 0;
    const auto meet = [](std::atomic<int>& count) {
      for (++count; count < 2;) std::this_thread::yield();
    };
    const auto ask = [&](RowIndex row) {
      constexpr std::int64_t kBytes = (kIds + 1) * kPage;
      Admission admission(job.ledger, job.ledger.row(row), 0);
      meet(ready);
      Admission::Verdict verdict = admission.ask(kBytes);
      while (verdict == Admission::Verdict::kContended) verdict = admission.ask(kBytes);
      if (verdict == Admission::Verdict::kGranted) ++granted;
      meet(decided);
      admission.change(0);
    };
    std::thread other(ask, 1);
    ask(0);
    other.join();
    REQUIRE(granted == 1);
  }
}

}  // namespace
}  // namespace ebbtide
