#include "python/distributed_module.h"

#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "distributed/copy_backs.h"
#include "distributed/gloo_bridge.h"
#include "distributed/host_channel.h"
#include "distributed/nccl_backend.h"

namespace manyrank::pytorch {
namespace {

using ReleasesGil = py::call_guard<py::gil_scoped_release>;

void add_operands(const py::dict& fields, const std::string& side,
                  const std::vector<FlightRecorder::Operand>& operands) {
  py::list sizes;
  py::list types;
  for (const FlightRecorder::Operand& operand : operands) {
    sizes.append(std::vector<std::int64_t>(operand.sizes.begin(), operand.sizes.end()));
    types.append(c10::toString(operand.type));
  }
  fields[py::str(side + "_sizes")] = sizes;
  fields[py::str(side + "_dtypes")] = types;
}

py::list frames_of(torch::CapturedTraceback& stack) {
  const torch::SymbolizedTracebacks symbols = torch::symbolize({&stack});
  py::list frames;
  for (const std::uint64_t index : symbols.tracebacks.at(0)) {
    const auto& frame = symbols.all_frames.at(index);
    frames.append(py::dict(py::arg("name") = frame.funcname, py::arg("filename") = frame.filename,
                           py::arg("line") = frame.lineno));
  }
  return frames;
}

// With the keys of PyTorch's dumps. "progress" is ours: None for a part of a coalesced call.
py::dict fields_of(const FlightRecorder::Entry& entry, bool with_frames) {
  py::dict fields;
  fields["record_id"] = entry.id;
  fields["pg_id"] = entry.group->id;
  fields["process_group"] = py::make_tuple(entry.group->name, entry.group->description);
  fields["thread_name"] = entry.thread_name;
  fields["thread_id"] = c10::str(entry.thread);
  fields["collective_seq_id"] = entry.collectives;
  fields["p2p_seq_id"] = entry.sends_and_receives;
  fields["op_id"] = entry.operations;
  fields["profiling_name"] = entry.name;
  fields["time_created_ns"] = std::chrono::nanoseconds(entry.created.time_since_epoch()).count();
  fields["timeout_ms"] = entry.timeout.count();
  fields["is_p2p"] = entry.is_p2p;
  add_operands(fields, "input", entry.inputs);
  add_operands(fields, "output", entry.outputs);
  if (with_frames) fields["frames"] = frames_of(*entry.stack);
  fields["progress"] = py::none();
  if (entry.progress) fields["progress"] = entry.progress->has_finished();
  return fields;
}

void bind_flight_recorder(py::module_& module) {
  module.def("recorded_calls", [](bool with_frames) {
    py::list calls;
    for (const FlightRecorder::Entry& entry : FlightRecorder::of_this_rank().entries()) {
      calls.append(fields_of(entry, with_frames));
    }
    return calls;
  });
  module.def("recorded_groups", [] {
    py::list groups;
    for (const auto& group : FlightRecorder::of_this_rank().groups()) {
      groups.append(py::make_tuple(group->name, group->description, group->members));
    }
    return groups;
  });
  module.def("forget_recorded_calls", [] { FlightRecorder::of_this_rank().reset(); });
}

void bind_host_channel(py::module_& module) {
  py::class_<HostChannel>(module, "HostChannel")
      .def(py::init([](std::string world, std::string name, std::vector<int> members, int rank,
                       const std::string& purpose) {
        const int size = static_cast<int>(members.size());
        return HostChannel(
            {world + "/host", std::move(name), std::move(world), std::move(members), rank, size},
            purpose);
      }))
      .def("exchange",
           [](const HostChannel& self, const std::string& own, const std::string& purpose) {
             py::list parts;
             for (const std::string& part : self.exchange(own, purpose))
               parts.append(py::bytes(part));
             return parts;
           });
}

void bind_backend(py::module_& module) {
  using Options = c10d::Backend::Options;
  py::enum_<NcclKind>(module, "NcclKind")
      .value("classic", NcclKind::classic)
      .value("nccl2", NcclKind::nccl2)
      .value("nccl2_lazy", NcclKind::nccl2_lazy)
      .value("bare", NcclKind::bare);
  module.def("new_options", [](std::chrono::milliseconds timeout, std::string name,
                               std::vector<std::uint64_t> ranks) {
    auto options = c10::make_intrusive<Options>("nccl", timeout);
    options->group_name = std::move(name);
    options->global_ranks_in_group = std::move(ranks);
    return options;
  });

  py::class_<NcclBackend, c10d::Backend, c10::intrusive_ptr<NcclBackend>>(module, "NcclBackend")
      .def(py::init([](std::string id, std::string title, std::string world,
                       std::vector<int> members, int rank, int size,
                       const c10::intrusive_ptr<Options>& options, NcclKind kind,
                       bool connects_lazily) {
        return c10::make_intrusive<NcclBackend>(
            GroupIdentity{std::move(id), std::move(title), std::move(world), std::move(members),
                          rank, size},
            options, NcclBackend::Settings{kind, connects_lazily});
      }))
      .def_property_readonly("_base_options", &NcclBackend::getBackendOptions)
      .def_property_readonly("_name_and_ranks",
                             [](NcclBackend& self) {
                               return std::pair(self.getGroupUid(),
                                                self.getBackendOptions()->global_ranks_in_group);
                             })
      .def_property(
          "_other_options", [](NcclBackend& self) { return py::bytes(self.other_options()); },
          [](NcclBackend& self, std::string options) { self.other_options() = std::move(options); })
      .def_property_readonly("uid", &NcclBackend::getID)
      .def("comm_split_count", &NcclBackend::split_count)
      .def("get_error", &NcclBackend::getError, ReleasesGil())
      .def("_bind_to", &NcclBackend::setBoundDeviceId)
      .def("_is_initialized", &NcclBackend::is_connected)
      .def("_set_default_timeout", &NcclBackend::setTimeout)
      .def("_add_ephemeral_timeout", &NcclBackend::addEphemeralTimeout)
      .def("_set_enable_nan_check", &NcclBackend::set_nan_check)
      .def("_verify_work_timeout",
           [](NcclBackend& /*self*/, const WorkPtr& work, std::chrono::milliseconds timeout) {
             return dynamic_cast<NcclWork&>(*work).getTimeout() == timeout;
           })
      .def_static("_group_start", [] { Batch::of_this_thread().begin(); })
      .def_static("_group_end", [] { Batch::of_this_thread().end(); }, ReleasesGil());
}

}  // namespace

void bind_distributed(py::module_& module) {
  module.def("bridge_gloo", &bridge_gloo);
  module.def("group_title", &group_title);
  module.def("finish_copy_backs", [] { PendingCopyBacks::get().finish_all(); }, ReleasesGil());
  bind_host_channel(module);
  bind_backend(module);
  bind_flight_recorder(module);
}

}  // namespace manyrank::pytorch
