#include "settings.h"

#include <fstream>
#include <map>
#include <sstream>
#include <variant>

namespace transformer {
namespace {

namespace parallel = manyrank::parallel;

void require_one_of(const char* flag, const std::string& value,
                    const std::vector<std::string>& choices) {
  if (std::ranges::count(choices, value) != 0) return;
  throw std::invalid_argument(
      c10::str(flag, " is one of ", c10::Join(", ", choices), ", not '", value, "'"));
}

void read(const std::string& /*flag*/, const std::string& text, std::string* value) {
  *value = text;
}

void read(const std::string& flag, const std::string& text, auto* number) {
  std::istringstream in(text);
  if (in >> *number && in.eof() && *number >= 0) return;
  throw std::invalid_argument(c10::str(flag, " needs a number from 0 up, not '", text, "'"));
}

}  // namespace

Settings Settings::parse(const std::vector<std::string>& words) {
  Settings s;
  const std::map<std::string, std::variant<int*, double*, std::string*>> flags{
      {"--comm", &s.comm},   {"--ranks", &s.ranks},         {"--pp", &s.pp},
      {"--tp", &s.tp},       {"--zero", &s.zero},           {"--schedule", &s.schedule},
      {"--dtype", &s.dtype}, {"--optimizer", &s.optimizer}, {"--microbatches", &s.microbatches},
      {"--clip", &s.clip},   {"--steps", &s.steps},         {"--seed", &s.seed},
      {"--check", &s.check}};
  for (std::size_t i = 0; i < words.size(); i += 2) {
    const auto flag = flags.find(words[i]);
    if (flag == flags.end()) throw std::invalid_argument("there is no flag " + words[i]);
    if (i + 1 == words.size()) throw std::invalid_argument(words[i] + " needs a value");
    std::visit([&](auto* value) { read(words[i], words[i + 1], value); }, flag->second);
  }
  require_one_of("--comm", s.comm, {"sim", "gloo", "nccl"});
  require_one_of("--zero", std::to_string(s.zero), {"0", "1", "2", "3"});
  require_one_of("--dtype", s.dtype, {"float64", "float32", "bfloat16", "mixed"});
  require_one_of("--optimizer", s.optimizer, {"sgd", "adam"});
  if (s.dtype == "mixed" && s.zero == 0)
    throw std::invalid_argument("--dtype mixed needs --zero 1, 2 or 3");
  return s;
}

std::vector<parallel::Dimension> Settings::mesh() const {
  return parallel::Mesh::checked({{"pp", pp}, {"dp", parallel::Dimension::kRest}, {"tp", tp}},
                                 ranks);
}

parallel::Schedule Settings::pipeline_schedule() const {
  if (schedule == "gpipe") return parallel::Schedule(parallel::gpipe(pp, microbatches));
  if (schedule == "1f1b") return parallel::Schedule(parallel::one_f_one_b(pp, microbatches));
  if (schedule == "interleaved")
    return parallel::Schedule(parallel::interleaved_1f1b(pp, microbatches, 2));
  std::ostringstream text;
  if (!(text << std::ifstream(schedule).rdbuf())) {
    throw std::invalid_argument(
        "--schedule is gpipe, 1f1b, interleaved or a file with a table, not '" + schedule + "'");
  }
  parallel::Schedule own(parallel::parse_table(text.str()));
  if (own.ranks() == pp) return own;
  throw std::invalid_argument(
      c10::str(schedule, " has rows for ", own.ranks(), " ranks, but --pp is ", pp));
}

c10::ScalarType Settings::stored_type() const {
  if (dtype == "float64") return c10::kDouble;
  return dtype == "bfloat16" ? c10::kBFloat16 : c10::kFloat;
}

c10::ScalarType Settings::compute_type() const {
  return dtype == "mixed" ? c10::kBFloat16 : stored_type();
}

}  // namespace transformer
