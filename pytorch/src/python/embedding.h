#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "manyrank/sim/link.h"

namespace manyrank::pytorch {

// How much a source file is the user's own. A site is the innermost frame of the highest grade.
enum class FileGrade : std::uint8_t { framework, library, user };

// Python as a context sees it: the user's line, the GIL and signals.
class PythonEmbedding final : public sim::Embedding {
 public:
  // Paths that begin with a prefix get its grade. The first match counts.
  using Prefixes = std::vector<std::pair<std::string, FileGrade>>;

  explicit PythonEmbedding(Prefixes prefixes) : prefixes_(std::move(prefixes)) {}

  [[nodiscard]] FileGrade grade(std::string_view file) const;

  Caller caller() override;
  void block(const std::function<bool()>& attempt) override;

 private:
  Prefixes prefixes_;
};

}  // namespace manyrank::pytorch
