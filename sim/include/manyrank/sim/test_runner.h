#pragma once

#include <memory>
#include <string>
#include <vector>

#include "manyrank/sim/ids.h"

namespace manyrank::sim {

// Tells a job which test this process runs. The findings of its own ranks and of its descendants
// then belong to that test. Each function throws JobAborted if the job is gone.
class TestRunner {
 public:
  explicit TestRunner(const std::string& address);
  ~TestRunner();

  // `excused` is as in Test. An empty id means that no test runs.
  void begin(std::string id, std::vector<std::string> excused);
  void fail(Site site, std::string error);
  // A report in JSON, with the findings of the present test alone.
  std::string report();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace manyrank::sim
