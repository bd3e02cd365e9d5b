#include "log/find_cuts.h"

#include <algorithm>

#include "orders/algorithms.h"

namespace manyrank::fakecomm {
namespace {

using Choices = std::vector<const LoggedChoice*>;

// A group with more combinations of methods than this counts as ambiguous.
constexpr std::size_t kMostCombinations = 1024;

CallSize size_of_call(const Call& call) { return {call.op, bytes_of(call)}; }

// NCCL takes the fastest algorithm that can do a call. So a logged choice holds for another type or
// op, if that can use it and has no algorithm more. Only float8 has costs of its own.
bool holds_for(const LoggedChoice& choice, const Call& call, int version) {
  if (!reduces(call.op)) return true;
  if (!can_reduce(choice.method.first, call.type, call.reduce_op, version)) return false;
  if (!choice.arithmetic) return true;
  const DataType type = choice.arithmetic->first;
  const ReduceOp op = choice.arithmetic->second;
  const auto is_new = [&](Algorithm algorithm) {
    return can_reduce(algorithm, call.type, call.reduce_op, version) &&
           !can_reduce(algorithm, type, op, version);
  };
  return is_float8(type) == is_float8(call.type) && !is_new(Algorithm::nvls) &&
         !(call.op == Op::reduce_scatter && is_new(Algorithm::pat));
}

// For each call.
std::vector<Choices> choices_for(const LoggedCommunicator& logged, std::span<const Call> calls,
                                 std::span<const Run> runs, int version) {
  std::uint64_t group = 0;
  for (const Run& run : runs) {
    for (const std::size_t index : run.calls) group += fingerprint(size_of_call(calls[index]));
  }
  std::vector<Choices> choices(calls.size());
  for (std::size_t index = 0; index < calls.size(); ++index) {
    const auto found = logged.choices.find(size_of_call(calls[index]));
    if (found == logged.choices.end()) continue;
    for (const LoggedChoice& choice : found->second) {
      if ((choice.group == 0 || choice.group == group) &&
          holds_for(choice, calls[index], version)) {
        choices[index].push_back(&choice);
      }
    }
  }
  return choices;
}

// The run with each method that the log has for all of its calls.
std::vector<Run> variants_of(const Run& run, std::span<const Choices> choices) {
  std::vector<Run> variants;
  for (const LoggedChoice* choice : choices[run.calls.front()]) {
    const auto has_method = [&](std::size_t index) {
      return std::ranges::count(choices[index], choice->method, &LoggedChoice::method) != 0;
    };
    if (std::ranges::count(variants, choice->method, &Run::method) == 0 &&
        std::ranges::all_of(run.calls, has_method)) {
      variants.push_back({run.calls, choice->method});
    }
  }
  return variants;
}

// A tuner plugin may ask for any number of channels.
std::vector<Run> with_each_count(const std::vector<Run>& variants, int channels) {
  std::vector<Run> all;
  for (const Run& run : variants) {
    for (int count = 1; count <= channels; ++count) all.push_back({run.calls, run.method, count});
  }
  return all;
}

// Empty unless they fit.
std::optional<FoundCuts> try_runs(std::span<const Call> calls, std::span<const Run> runs,
                                  std::span<const Choices> choices, const Tuning& tuning) {
  FoundCuts found{.cuts = cut_into_channels(calls, runs, tuning)};
  for (const Run& run : runs) {
    for (const std::size_t index : run.calls) {
      const Cut& cut = found.cuts[index];
      bool fits = false;
      bool is_certain = false;
      for (const LoggedChoice* choice : choices[index]) {
        const bool has_channels = choice->first_channel == cut.first_channel &&
                                  choice->last_channel == cut.last_channel();
        if (choice->method != cut.method || !(has_channels || cut.counts.empty())) continue;
        fits = true;
        is_certain |= !choice->may_be_of_another;
      }
      if (!fits) return std::nullopt;
      found.may_be_of_another |= !is_certain;
    }
  }
  return found;
}

}  // namespace

FoundCuts find_cuts(const LoggedCommunicator& logged, std::span<const Call> calls,
                    std::span<const Tuning> tunings, bool has_tuner) {
  using enum FoundCuts::Outcome;
  const Tuning& tuning = tunings.front();
  std::vector<Run> runs = sort_into_runs(calls, tuning);
  const std::vector<Choices> choices = choices_for(logged, calls, runs, tuning.version);
  std::vector<std::vector<Run>> variants;
  std::size_t combinations = tunings.size();
  for (const Run& run : runs) {
    variants.push_back(variants_of(run, choices));
    if (variants.back().empty()) return {no_choice};
    if (has_tuner && runs.size() == 1) variants[0] = with_each_count(variants[0], tuning.channels);
    combinations = std::min(combinations * variants.back().size(), kMostCombinations + 1);
  }
  if (combinations > kMostCombinations) return {several_fit};

  FoundCuts result{none_fits};
  for (std::size_t combination = 0; combination < combinations; ++combination) {
    std::size_t digits = combination;
    for (std::size_t i = 0; i < runs.size(); digits /= variants[i++].size()) {
      runs[i] = variants[i][digits % variants[i].size()];
    }
    std::optional<FoundCuts> found = try_runs(calls, runs, choices, tunings[digits]);
    if (!found) continue;
    if (result.outcome == one && found->cuts != result.cuts) return {several_fit};
    result = std::move(*found);
  }
  return result;
}

}  // namespace manyrank::fakecomm
