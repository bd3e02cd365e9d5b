#include "checks/check.h"

namespace manyrank::sim {

Checks::Checks(const CheckSetup& setup) : setup_(setup) {
#define MANYRANK_CHECK(name)
#define MANYRANK_JOB_CHECK(name) of_job_.push_back(make_##name##_check(setup_));
#include "checks/checks.def"
#undef MANYRANK_JOB_CHECK
#undef MANYRANK_CHECK
  std::erase(of_job_, nullptr);
}

void Checks::make_checks_of(std::size_t world) {
  of_worlds_.resize(std::max(of_worlds_.size(), world + 1));
#define MANYRANK_CHECK(name) of_worlds_[world].push_back(make_##name##_check(setup_));
#define MANYRANK_JOB_CHECK(name)
#include "checks/checks.def"
#undef MANYRANK_JOB_CHECK
#undef MANYRANK_CHECK
  std::erase(of_worlds_[world], nullptr);
}

}  // namespace manyrank::sim
