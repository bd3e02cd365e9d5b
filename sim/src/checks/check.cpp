#include "checks/check.h"

namespace manyrank::sim {

Checks::Checks(const CheckSetup& setup) {
#define MANYRANK_CHECK(name) checks_.push_back(make_##name##_check(setup));
#include "checks/checks.def"
#undef MANYRANK_CHECK
  std::erase(checks_, nullptr);
}

}  // namespace manyrank::sim
