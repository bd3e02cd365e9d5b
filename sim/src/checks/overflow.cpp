// Warns of reductions that overflow. With a loss scaler that is expected, so a rank's overflows are
// forgotten whenever its scaler looks at the gradients.

#include <map>

#include "checks/check.h"

namespace manyrank::sim {
namespace {

class OverflowCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::Overflowed& event) override {
    unseen_[PendingFindings::key_of(event.remark)].try_emplace(event.context, event.remark);
  }

  void on(const event::FiniteChecked& event) override {
    for (auto& [key, by_context] : unseen_) by_context.erase(event.context);
  }

  void on(const event::WorldEnded& /*event*/) override {
    for (auto& [key, by_context] : std::exchange(unseen_, {})) {
      for (auto& [context, remark] : by_context) {
        findings().classify_even_if_closed(std::move(remark), Severity::warning);
      }
    }
  }

 private:
  std::map<PendingFindings::Key, std::map<ContextId, Remark>> unseen_;
};

}  // namespace

std::unique_ptr<Check> make_overflow_check(const CheckSetup& setup) {
  return std::make_unique<OverflowCheck>(setup);
}

}  // namespace manyrank::sim
