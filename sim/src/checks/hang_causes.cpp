// Adds to a mismatch or a hang what may have sent the ranks different ways: the exceptions that
// only some of them caught, and the values that they read from their devices and that differed.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

#include "checks/check.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

constexpr std::size_t kLinesShown = 3;
constexpr std::size_t kRowsPerLine = 4;
constexpr int kIndent = 4;

// The tables of the last few entries, the latest first.
std::string latest(const std::multimap<std::uint64_t, Explanation>& by_order) {
  std::string text;
  std::size_t shown = 0;
  for (auto entry = by_order.rbegin(); entry != by_order.rend() && shown++ < kLinesShown; ++entry) {
    text += entry->second.table(kIndent, kRowsPerLine);
  }
  return text;
}

// Gloo and stores end some hangs themselves, with an error.
bool has_waited_in_vain(const Finding& finding) {
  constexpr std::array kSigns{"/gloo/transport/", "Timed out waiting", "DistStoreError"};
  return finding.kind == FindingKind::rank_failed &&
         std::ranges::any_of(kSigns, [&](const char* sign) {
           return finding.message.find(sign) != std::string::npos;
         });
}

// Python names an object by its address, which would set each rank and each run apart.
std::string without_addresses(std::string text) {
  constexpr std::string_view kStart = " at 0x";
  for (std::size_t start = 0; (start = text.find(kStart, start)) != std::string::npos;) {
    text.erase(start, text.find_first_not_of("0123456789abcdef", start + kStart.size()) - start);
  }
  return text;
}

// The values that the ranks have read at one line. A rank's n-th is compared with the others' n-th.
class LineOfReads {
 public:
  struct Value {
    std::string text;
    std::uint64_t order = 0;  // among all notes of its rank
  };
  using Values = std::map<int, Value>;  // by rank

  void add(int rank, Value value) {
    const std::uint64_t number = ++counts_[rank];
    if (recent_.size() == kWindow && number < recent_.begin()->first) return;
    recent_[number][rank] = std::move(value);
    if (recent_.size() <= kWindow) return;
    auto oldest = recent_.extract(recent_.begin());
    if (differ(oldest.mapped())) earlier_ = {oldest.key(), std::move(oldest.mapped())};
  }

  // The last read at which these ranks differed, with its number. Empty if there is none.
  [[nodiscard]] std::pair<std::uint64_t, Values> last_difference(
      const std::vector<int>& ranks) const {
    const auto own = [&](Values values) {
      std::erase_if(values,
                    [&](auto& one) { return !std::ranges::binary_search(ranks, one.first); });
      return differ(values) ? values : Values();
    };
    for (const auto& [number, read] : recent_ | std::views::reverse) {
      if (Values values = own(read); !values.empty()) return {number, values};
    }
    return {earlier_.first, own(earlier_.second)};
  }

 private:
  static constexpr std::size_t kWindow = 128;

  static bool differ(const Values& values) {
    return std::ranges::any_of(
        values, [&](const auto& one) { return one.second.text != values.begin()->second.text; });
  }

  std::map<int, std::uint64_t> counts_;
  std::map<std::uint64_t, Values> recent_;    // by number
  std::pair<std::uint64_t, Values> earlier_;  // the last difference before those
};

class HangCausesCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::TrailNoted& event) override {
    const auto site = [&](SiteId id) -> const Site& {
      return job_.contexts.raw_site(event.context, id);
    };
    const int rank = job_.contexts[event.context].rank;
    if (rank < 0) return;
    // After a restart, the new rank starts to count again.
    if (contexts_.try_emplace(rank, event.context).first->second != event.context) {
      reads_.clear();
      catches_.clear();
      contexts_ = {{rank, event.context}};
    }
    for (const NoteTrail::Read& read : event.trail.reads) {
      reads_[site(read.site)].add(rank, {read.value, ++notes_[rank]});
    }
    for (const NoteTrail::Caught& caught : event.trail.caught) {
      Catches& own = catches_[{site(caught.raised), site(caught.handled), caught.type}][rank];
      own.count += caught.count;
      own.order = ++notes_[rank];
      if (!caught.text.empty()) own.text = without_addresses(caught.text);
    }
  }

  // This goes before the finding's last line, which is its advice.
  void on(const event::Explaining& event) override {
    using enum FindingKind;
    Finding& finding = event.finding;
    const std::array helped{collective_mismatch, p2p_mismatch, group_mismatch, deadlock, stall};
    const std::size_t advice = finding.message.rfind('\n');
    const bool is_hang = std::ranges::count(helped, finding.kind) != 0;
    if (!(is_hang || has_waited_in_vain(finding)) || advice == std::string::npos) return;
    std::vector<int> ranks = finding.ranks;
    if (!is_hang) {
      ranks.resize(world_size());
      std::iota(ranks.begin(), ranks.end(), 0);
    }
    std::string text;
    if (const std::string table = exceptions(ranks); !table.empty()) {
      text += "\n  Before that, they caught these exceptions:" + table;
    }
    if (const std::string table = values(ranks); !table.empty()) {
      text += "\n  The last values that they read on the CPU, and that differed:" + table;
    }
    finding.message.insert(advice, text);
  }

 private:
  struct Exception {
    Site raised;
    Site handled;
    std::string type;

    auto operator<=>(const Exception&) const = default;
  };
  struct Catches {
    std::int64_t count = 0;
    std::string text;
    std::uint64_t order = 0;
  };
  using ByRank = std::map<int, Catches>;

  [[nodiscard]] int world_size() const { return job_.worlds.size_of(job_.worlds.current()); }

  // What all ranks catch equally often, like a failed import, does not set them apart.
  [[nodiscard]] bool is_routine(const Exception& exception, const ByRank& by_rank) const {
    const std::int64_t count = by_rank.begin()->second.count;
    return !exception.type.ends_with("MemoryError") && std::ssize(by_rank) >= world_size() &&
           std::ranges::all_of(by_rank, [&](const auto& one) { return one.second.count == count; });
  }

  static std::string describe(const Exception& exception, const Catches& catches) {
    std::string text = exception.type;
    if (!catches.text.empty()) text += ": " + catches.text;
    text += " (caught";
    if (catches.count > 1) text += fmt::format(" {} times", catches.count);
    return exception.handled.known() ? fmt::format("{} at {})", text, name_site(exception.handled))
                                     : text + " by its thread)";
  }

  [[nodiscard]] std::string exceptions(const std::vector<int>& ranks) const {
    std::multimap<std::uint64_t, Explanation> by_order;
    for (const auto& [exception, by_rank] : catches_) {
      if (is_routine(exception, by_rank)) continue;
      Explanation rows;
      std::uint64_t order = 0;
      for (const auto& [rank, catches] : by_rank) {
        if (catches.count <= 0 || !std::ranges::binary_search(ranks, rank)) continue;
        rows.add(rank, exception.raised, describe(exception, catches));
        if (order == 0) order = catches.order;
      }
      if (order != 0) by_order.emplace(order, std::move(rows));
    }
    return latest(by_order);
  }

  [[nodiscard]] std::string values(const std::vector<int>& ranks) const {
    std::multimap<std::uint64_t, Explanation> by_order;
    for (const auto& [site, line] : reads_) {
      const auto [number, values] = line.last_difference(ranks);
      if (values.empty()) continue;
      Explanation rows;
      for (const auto& [rank, value] : values) {
        rows.add(rank, site, fmt::format("read {} of this line: {}", number, value.text));
      }
      by_order.emplace(values.begin()->second.order, std::move(rows));
    }
    return latest(by_order);
  }

  std::map<int, ContextId> contexts_;  // by rank
  std::map<Site, LineOfReads> reads_;
  std::map<Exception, ByRank> catches_;
  std::map<int, std::uint64_t> notes_;  // by rank, so that timing does not choose their order
};

}  // namespace

std::unique_ptr<Check> make_hang_causes_check(const CheckSetup& setup) {
  return std::make_unique<HangCausesCheck>(setup);
}

}  // namespace manyrank::sim
