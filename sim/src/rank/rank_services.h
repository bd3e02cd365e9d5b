#pragma once

#include "rank/device_backend.h"
#include "rank/fault_injector.h"
#include "rank/race_checker.h"

namespace manyrank::sim {

// The parts that a context's allocator, op queue and host syncs have in common. Each uses only
// those before it.
struct RankServices {
  RankServices(Membership& membership, std::shared_ptr<LanguageRuntime> runtime)
      : counters(membership.counters != nullptr ? *membership.counters : unshared_counters),
        client(std::move(membership.link), std::move(runtime)),
        memory(std::move(membership.memory)),
        backend(DeviceBackend::make(memory.card())),
        spans(membership.controls.wants_timeline(), membership.node, client, streams, memory),
        pending(client, streams, spans, memory),
        flags(client, pending, counters),
        races(client, streams, flags),
        faults(membership.controls.fault_list(), client, pending) {}

  SharedCounters unshared_counters;
  SharedCounters& counters;
  EngineClient client;
  DeviceMemory memory;
  std::unique_ptr<DeviceBackend> backend;
  StreamTable streams;
  SpanLog spans;
  PendingTransfers pending;
  FlagSender flags;
  RaceChecker races;
  FaultInjector faults;
};

}  // namespace manyrank::sim
