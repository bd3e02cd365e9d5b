// Warns of calls that finish only if a GPU runs several transfers at the same time.

#include "checks/check.h"
#include "checks/serial_replay.h"

namespace manyrank::sim {
namespace {

class OrderHazardCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::TransferQueued& event) override {
    replay_.queue(event.transfer, event.device);
  }
  void on(const event::CallsMatched& event) override { replay_.match(event.match); }
  void on(const event::TransferFinished& event) override { replay_.finish(event.transfer); }

  void on(const event::RequestHandled& /*event*/) override {
    for (const SerialReplay::Hazard& hazard : replay_.take_hazards()) warn(hazard);
  }

 private:
  void warn(const SerialReplay::Hazard& hazard) {
    Remark remark{FindingKind::order_hazard,
                  "these calls finish only if a GPU runs them at the same time",
                  {},
                  "Make the calls in one order on all ranks, also on different communicators, and "
                  "batch sends and receives that must run together."};
    for (const auto& [role, is_later] : hazard) {
      const Match::Party& party = role.party();
      remark.rows.push_back({party.rank, job_.contexts.site(party.transfer.context, party.site),
                             (is_later ? "then:  " : "first: ") + role.what()});
    }
    findings().classify(std::move(remark), Severity::warning);
  }

  SerialReplay replay_;
};

}  // namespace

std::unique_ptr<Check> make_order_hazard_check(const CheckSetup& setup) {
  return std::make_unique<OrderHazardCheck>(setup);
}

}  // namespace manyrank::sim
