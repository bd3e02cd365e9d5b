// Gathers what each rank has had on its devices, for the report and for a finding of out-of-memory.

#include <fmt/format.h>

#include <map>

#include "checks/check.h"
#include "manyrank/sim/explanation.h"
#include "report/memory_table.h"

namespace manyrank::sim {
namespace {

constexpr std::string_view kLeftOut = "the CUDA context, NCCL's buffers and libraries' workspaces";

class MemoryPeaksCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::MemoryNoted& event) override {
    const MemoryUse& use = event.use;
    const int rank = std::max(job_.contexts[event.context].rank, 0);
    const Figures peak = figures_of(event.context, use.at_peak, use.peak_reserved, use.capacity);
    // A rank's process may be followed by another, as in a test suite.
    Figures& known = peaks_[rank][use.device];
    if (peak.allocated() >= known.allocated()) known = peak;
    if (use.has_failed) {
      failures_[rank] =
          figures_of(event.context, use.at_failure, use.reserved_at_failure, use.capacity);
    }
    if (job_.controls.dry_run && use.peak_needed + margin(use.capacity) > use.capacity) {
      tight_[rank] = {peak, use.peak_needed};
    }
  }

  void on(const event::WorldEnded& /*event*/) override {
    has_ended_ = true;
    for (const auto& [rank, need] : std::exchange(tight_, {}))
      warn_of_margin(rank, need.first, need.second);
  }

  // The table goes before the advice, which is a message's last line.
  void on(const event::Explaining& event) override {
    Finding& finding = event.finding;
    if (finding.kind != FindingKind::out_of_memory) return;
    MemoryTable table;
    for (const int rank : finding.ranks) {
      if (failures_.contains(rank)) table.add(rank, failures_[rank]);
    }
    if (table.empty()) return;
    finding.message.insert(finding.message.rfind('\n'),
                           "\n  The memory in use at that moment:" + table.to_text());
  }

  void on(const event::Reporting& event) override {
    MemoryTable table;
    std::int64_t capacity = 0;
    for (const auto& [rank, by_device] : peaks_) {
      for (auto [device, figures] : by_device) {
        if (by_device.size() > 1) figures.device = device;
        capacity = std::max(capacity, figures.capacity);
        table.add(rank, std::move(figures));
      }
    }
    if (table.empty()) return;
    Section section{
        "memory", fmt::format(R"({{"margin":{},"peaks":{}}})", margin(capacity), table.to_json())};
    if (job_.controls.dry_run && !is_told_by_finding(event.report)) {
      const bool is_early = !has_ended_ || !event.report.findings.empty();
      section.text = fmt::format(
          "manyrank: peak memory{} on GPUs of {}:{}\n  Not counted: {}. Allow {} for them.\n",
          is_early ? " so far" : "", format_size(capacity), table.to_text(), kLeftOut,
          format_size(margin(capacity)));
    }
    event.report.sections.push_back(std::move(section));
  }

 private:
  using Figures = MemoryTable::Figures;

  [[nodiscard]] Figures figures_of(ContextId context, const HeldMemory& held, std::int64_t reserved,
                                   std::int64_t capacity) const {
    Figures figures{held.by_role, reserved, capacity};
    for (const auto& [site, bytes] : held.lines) {
      const Site& line = job_.contexts.site(context, site);
      if (line.known()) figures.lines.emplace_back(line, bytes);
    }
    return figures;
  }

  [[nodiscard]] std::int64_t margin(std::int64_t capacity) const {
    constexpr std::int64_t kUsual = std::int64_t{3} << 30U;
    const std::int64_t given = job_.controls.memory_margin;
    return given >= 0 ? given : std::min(kUsual, capacity / 10);
  }

  [[nodiscard]] bool is_told_by_finding(const Report& report) const {
    return !report.findings.empty() && report.findings[0].kind == FindingKind::out_of_memory &&
           report.findings[0].ranks.size() == peaks_.size() && !failures_.empty();
  }

  void warn_of_margin(int rank, const Figures& peak, std::int64_t needed) {
    findings().classify(
        {FindingKind::out_of_memory,
         " may not fit on a real GPU",
         {{rank, peak.lines.empty() ? Site() : peak.lines.front().first,
           fmt::format("needs {} of {}, which leaves less than {}", format_size(needed),
                       format_size(peak.capacity), format_size(margin(peak.capacity)))}},
         fmt::format("A real GPU also holds {}. Use less memory, or lower --memory-margin.",
                     kLeftOut)},
        Severity::warning);
  }

  std::map<int, std::map<int, Figures>> peaks_;            // by rank and device
  std::map<int, std::pair<Figures, std::int64_t>> tight_;  // with the bytes that the rank needs
  bool has_ended_ = false;
  std::map<int, Figures> failures_;  // each rank's last
};

}  // namespace

std::unique_ptr<Check> make_memory_peaks_check(const CheckSetup& setup) {
  return std::make_unique<MemoryPeaksCheck>(setup);
}

}  // namespace manyrank::sim
