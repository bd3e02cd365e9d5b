// Warns of two ranks that use one file, at least one of them changing it, with nothing between the
// two uses that orders their CPUs. Races are judged at a world's end, when it is known which
// processes were ranks of one world, and which files were locks.

#include <fmt/format.h>

#include <algorithm>

#include "checks/check.h"
#include "checks/file_history.h"
#include "checks/missed_files.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

class FileRaceCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::TransferSubmitted& event) override {
    order_.submit(event.context, event.request);
  }
  void on(const event::CallsMatched& event) override {
    if (event.match->on_host) return;
    parties_.clear();
    for (const Match::Party& party : event.match->parties) parties_.push_back(party.transfer);
    order_.meet(parties_);
  }
  void on(const event::TransfersMet& event) override { order_.meet(event.transfers); }
  void on(const event::TransferFinished& event) override { order_.finish(event.transfer); }
  void on(const event::HostWaited& event) override { order_.wait(event.context, event.transfers); }
  void on(const event::HostSignalled& event) override {
    order_.signal(event.context, event.channel);
  }
  void on(const event::HostAwaited& event) override { order_.await(event.context, event.channel); }

  void on(const event::Identified& event) override {
    if (!event.self.world.empty()) users_[event.context].worlds.insert(event.self.world);
    users_[event.context].verdict_worlds.insert(job_.worlds.current());
  }

  void on(const event::Exited& event) override {
    users_[event.context].contexts_at_exit = job_.contexts.size();
  }

  void on(const event::FileUsed& event) override {
    const auto& [context, use] = event;
    users_[context].node = use.node;
    if (use.kind == Kind::hide) return void(hidden_by_.insert(use.name));
    if (use.kind == Kind::follow) return follow(context, job_.contexts.ids());
    const std::shared_ptr<FileHistory> file = files_[use.name];
    if (use.kind == Kind::search) return search(context, use, file);
    if (use.kind == Kind::observe) return observe(context, *file);
    if (use.kind == Kind::read) return read(context, use, file);
    missed_.note_use(context, *file);
    if (use.kind != Kind::lock) return change(context, use, file);
    file->is_lock = true;
    observe(context, *file);
    file->lock_holders.insert(context);
  }

  // A rank that loses a race may fail on a missing or half-written file.
  void on(const event::Explaining& event) override {
    Finding& failure = event.finding;
    const std::size_t advice = failure.message.rfind('\n');
    if (failure.kind != FindingKind::rank_failed || advice == std::string::npos) return;
    for (const auto& [uses, file] : races_) {
      const FileRace race{uses.first, uses.second, file};
      if (!is_reportable(race) || !doubt_about(race).empty()) continue;
      for (const auto& [own, other] : {uses, std::pair(uses.second, uses.first)}) {
        const RankSite place{job_.contexts[own.context].rank, site_of(own)};
        if (std::ranges::count(failure.sites, place) == 0) continue;
        const Remark::Row row = row_of(other, *file);
        failure.message.insert(
            advice, fmt::format("\n  This line is in a file-race: rank {} {} at {}.", row.rank,
                                row.what, name_site(row.site)));
        return;
      }
    }
  }

  void on(const event::WorldEnded& /*event*/) override {
    const WorldId world = job_.worlds.current();
    std::set<Site> racing_lines;
    for (const auto& [uses, file] : std::exchange(races_, {})) {
      const ContextId user = uses.first.context;
      if (world != Worlds::kCommand && !users_[user].verdict_worlds.contains(world)) {
        races_.emplace(uses, file);
        continue;
      }
      if (!judge({uses.first, uses.second, file})) continue;
      racing_lines.insert({site_of(uses.first), site_of(uses.second)});
    }
    // Where some ranks have found the file and others have not, it is one mistake.
    for (const FileRace& race : missed_.races(job_.contexts)) {
      const ContextId searcher = race.one.context;
      const bool may_come_back =
          world != Worlds::kCommand && job_.contexts[searcher].state != RankState::finished;
      if (!job_.worlds.is_current(searcher) || may_come_back) continue;
      if (!racing_lines.contains(site_of(race.two))) judge(race);
    }
  }

  void on(const event::Reporting& event) override {
    event.report.notices.insert(notices_.begin(), notices_.end());
  }

 private:
  using Kind = UseFile::Kind;
  struct User {
    int node = 0;
    std::set<std::string> worlds;
    std::set<WorldId> verdict_worlds;
    std::size_t contexts_at_exit = SIZE_MAX;  // so those after them have begun later
  };

  void search(ContextId context, const UseFile& use, const std::shared_ptr<FileHistory>& file) {
    const TimedFileUse timed{{context, use.kind, use.site}, order_.tick(context)};
    missed_.note_search(timed, order_.now(context), file, use.is_there);
    observe(context, *file);
  }

  void read(ContextId context, const UseFile& use, const std::shared_ptr<FileHistory>& file) {
    if (file->is_replaced || file->changes.empty()) observe(context, *file);
    missed_.note_read(context, *file, *files_[file->folder()]);
    access(context, use, file);
  }

  // Whoever sees that the file has come, changed or gone knows only what came before that.
  void change(ContextId context, const UseFile& use, const std::shared_ptr<FileHistory>& file) {
    const std::shared_ptr<FileHistory> folder = files_[file->folder()];
    file->published.include(order_.now(context));
    if (!use.is_there) folder->published.include(order_.now(context));
    file->lock_holders.erase(context);
    file->is_replaced |= use.kind == Kind::replace;
    if (use.kind == Kind::remove) access(context, use, file);
    if (use.kind != Kind::write) return;
    file->writing_nodes.insert(use.node);
    const TimedFileUse write = access(context, use, file);
    if (!use.is_there) missed_.note_creation(write, order_.now(context), file, *folder);
  }

  // Closing a file gives up its lock unseen, so a holder may have done so just now.
  void observe(ContextId context, const FileHistory& file) {
    order_.now(context).include(file.published);
    follow(context, file.lock_holders);
  }

  void follow(ContextId context, const auto& others) {
    for (const ContextId other : others) order_.now(context).include(order_.now(other));
  }

  TimedFileUse access(ContextId context, const UseFile& request,
                      const std::shared_ptr<FileHistory>& file) {
    const FileUse use{context, request.kind, request.site};
    const auto compare_with = [&](const std::map<FileUse, std::uint64_t>& earlier) {
      for (const auto& [other, tick] : earlier) {
        if (tick <= order_.now(context).of(other.context)) continue;
        if (use.kind == Kind::remove && other.kind == Kind::remove) continue;
        std::shared_ptr<FileHistory>& shown = races_[std::minmax(use, other)];
        if (!shown || shown->is_lock || file->name < shown->name) shown = file;
      }
    };
    compare_with(file->changes);
    if (use.kind != Kind::read) compare_with(file->reads);
    const std::uint64_t tick = order_.tick(context);
    (use.kind == Kind::read ? file->reads : file->changes)[use] = tick;
    return {use, tick};
  }

  // Other processes, such as those of two launches, are ordered by whatever starts them.
  [[nodiscard]] bool are_peers(ContextId one, ContextId two) const {
    if (job_.contexts.is_launched(one) && job_.contexts.is_launched(two)) return true;
    const auto [first, second] = std::minmax(one, two);
    return job_.contexts[one].rank != job_.contexts[two].rank &&
           static_cast<std::size_t>(second) < users_[first].contexts_at_exit &&
           std::ranges::any_of(
               users_[one].worlds,
               [&](const std::string& world) { return users_[two].worlds.contains(world); });
  }

  // Locks and renamed caches are made to be used in no order.
  [[nodiscard]] bool is_reportable(const FileRace& race) const {
    const FileHistory& file = *race.file;
    return !file.is_lock && !(race.has(Kind::remove) && file.is_replaced) &&
           are_peers(race.one.context, race.two.context);
  }

  // Whether it has made a finding of the race.
  bool judge(const FileRace& race) {
    const FileHistory& file = *race.file;
    if (!is_reportable(race)) return false;
    if (const std::string doubt = doubt_about(race); !doubt.empty()) {
      notices_.insert(doubt);
      return false;
    }
    const Kind first = race.has(Kind::remove) ? Kind::remove : Kind::write;
    const Kind second = race.one.kind == first ? race.two.kind : race.one.kind;
    findings().classify_even_if_closed(
        {FindingKind::file_race,
         fmt::format("one rank {} a file that another {}, and nothing orders the two",
                     verb_of(first), verb_of(second)),
         {row_of(race.one, file), row_of(race.two, file)},
         first == second ? kOneWriterAdvice : kOrderAdvice},
        Severity::warning);
    return true;
  }

  [[nodiscard]] std::string doubt_about(const FileRace& race) const {
    if (!hidden_by_.empty() || !job_.report.unchecked_groups.empty()) {
      return fmt::format("races on files are not reported, since {} may order the ranks",
                         hidden_by_.empty() ? "a group that was not checked" : *hidden_by_.begin());
    }
    const int node = users_[race.one.context].node;
    const int other_node = users_[race.two.context].node;
    const std::set<int>& writers = race.file->writing_nodes;
    if (node == other_node || !writers.contains(node) || !writers.contains(other_node)) return "";
    return fmt::format(
        "each node writes {} in no order with the others, which is a race if they share a disk",
        race.file->base_name());
  }

  static std::string_view verb_of(Kind kind) {
    if (kind == Kind::read) return "reads";
    if (kind == Kind::search) return "looks for";
    return kind == Kind::write ? "writes" : "removes";
  }

  [[nodiscard]] const Site& site_of(const FileUse& use) const {
    return job_.contexts.site(use.context, use.site);
  }

  [[nodiscard]] Remark::Row row_of(const FileUse& use, const FileHistory& file) const {
    return {job_.contexts[use.context].rank, site_of(use),
            fmt::format("{} {}", verb_of(use.kind), file.base_name())};
  }

  static constexpr const char* kOrderAdvice =
      "Call barrier() on all ranks between the two. Other NCCL calls order a rank's CPU only once "
      "it has waited for their result.";
  static constexpr const char* kOneWriterAdvice =
      "Let one rank write the file, or give each rank a file of its own.";

  HostOrder order_;
  FileHistories files_;
  MissedFiles missed_;
  PerContext<User> users_;
  // Of the files on which two uses have raced, the first by name.
  std::map<std::pair<FileUse, FileUse>, std::shared_ptr<FileHistory>> races_;
  std::set<std::string> hidden_by_;
  std::set<std::string> notices_;
  std::vector<TransferId> parties_;  // kept for its buffer
};

}  // namespace

// On a real GPU, the CPU's waits are not seen.
std::unique_ptr<Check> make_file_race_check(const CheckSetup& setup) {
  return setup.job.controls.on_gpu ? nullptr : std::make_unique<FileRaceCheck>(setup);
}

}  // namespace manyrank::sim
