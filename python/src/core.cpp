// manyrank._core: the job's host and its report. It does not link LibTorch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "manyrank/fakecomm/network.h"
#include "manyrank/fakecomm/profile.h"
#include "manyrank/parity/check.h"
#include "manyrank/sim/coverage.h"
#include "manyrank/sim/hosting.h"
#include "manyrank/sim/job_server.h"
#include "manyrank/sim/os.h"
#include "manyrank/sim/output_files.h"
#include "manyrank/sim/wire.h"
#include "replay.h"

namespace py = pybind11;
namespace parity = manyrank::parity;
namespace sim = manyrank::sim;

PYBIND11_MODULE(_core, module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  module.attr("MAX_DEVICES_PER_NODE") = sim::kMaxDevicesPerNode;
  py::list kinds;
  for (const std::string_view name : sim::kind_names()) kinds.append(name);
  module.attr("KINDS") = kinds;
  py::register_exception<sim::InternalError>(module, "InternalError", PyExc_RuntimeError);
  module.def("parse_size", &sim::parse_size);
  module.def("adopt_orphans", &sim::os::adopt_orphans);
  module.def("signal_when_orphaned", &sim::os::signal_when_orphaned);
  module.def("remove_openmp_leftovers", &sim::os::remove_openmp_leftovers);
  module.def("keep_loopback_numeric", &sim::os::keep_loopback_numeric);
  module.def("claim_outputs", [](std::string report, std::string trace, std::string html,
                                 const std::vector<std::string>& command) {
    try {
      sim::claim({std::move(report), std::move(trace), std::move(html)}, command);
    } catch (const std::invalid_argument& error) {
      return py::bytes(error.what());
    }
    return py::bytes();
  });
  module.def("report_internal_error", &sim::report_internal_error, WithoutGil());
  module.def("host_until_exit", [](const sim::Topology& topology, double timeout,
                                   const sim::Controls& controls, std::string report_path) {
    return sim::host_until_exit(
        {.topology = topology, .stall_seconds = timeout, .controls = controls},
        manyrank::fakecomm::make_network(), std::move(report_path));
  });
  module.def("check_profile", [] { manyrank::fakecomm::Profile::from_environment(); });
  module.def("finish_hosting", &sim::finish_hosting);
  manyrank::bind_replay(module);

  py::class_<sim::Topology>(module, "Topology")
      .def(py::init(&sim::Topology::for_ranks), py::arg("ranks"), py::arg("nodes") = 1)
      .def_readonly("nodes", &sim::Topology::nodes)
      .def_readonly("devices_per_node", &sim::Topology::devices_per_node)
      .def_property_readonly("devices", &sim::Topology::devices)
      .def_readwrite("device_memory", &sim::Topology::device_memory)
      .def_readwrite("poison", &sim::Topology::poison);

  py::class_<sim::Controls> controls(module, "Controls");
  controls.def(py::init(&sim::Controls::from_environment))
      .def_readwrite("serial", &sim::Controls::serial)
      .def_readwrite("seed", &sim::Controls::seed)
      .def_readwrite("on_gpu", &sim::Controls::on_gpu)
      .def("check", &sim::Controls::check)
      .def("rules_only", &sim::Controls::rules_only);
  for (const auto& [name, member] : {std::pair("silence", &sim::Controls::silence),
                                     {"warn", &sim::Controls::warn},
                                     {"fatal", &sim::Controls::fatal},
                                     {"faults", &sim::Controls::faults},
                                     {"trace", &sim::Controls::trace},
                                     {"html", &sim::Controls::html}}) {
    controls.def_property(
        name, [member](const sim::Controls& self) { return py::bytes(self.*member); },
        [member](sim::Controls& self, std::string text) { self.*member = std::move(text); });
  }

  // Text is bytes, because it quotes paths and errors that need not be UTF-8.
  py::class_<sim::Report>(module, "Report")
      .def(py::init<>())
      .def_static("of_internal_error",
                  [](const std::string& error, std::string traceback) {
                    sim::Report report{.findings = {sim::internal_error(error)}};
                    report.findings.front().traceback = std::move(traceback);
                    return report;
                  })
      .def_readwrite("interrupted", &sim::Report::interrupted)
      .def_readwrite("lost_output", &sim::Report::lost_output)
      .def_readwrite("over_real_nccl", &sim::Report::over_real_nccl)
      .def("check_coverage", &sim::check_coverage)
      .def("keep_warnings_of", &sim::Report::keep_warnings_of)
      .def_property_readonly(
          "first_finding",
          [](const sim::Report& report) {
            return py::bytes(report.findings.empty() ? "" : to_text(report.findings.front()));
          })
      .def_property_readonly("exit_status", &sim::Report::exit_status)
      .def("to_json", [](const sim::Report& report) { return py::bytes(report.to_json()); })
      .def("to_text", [](const sim::Report& report) { return py::bytes(report.to_text()); })
      .def("write",
           [](const sim::Report& report, const std::string& path, const sim::Controls& asked) {
             return py::bytes(report.write(path, asked.trace, asked.html));
           })
      .def("add_notice",
           [](sim::Report& report, std::string text) { report.notices.insert(std::move(text)); })
      .def("add_stall",
           [](sim::Report& report, std::string message) {
             report.findings.push_back(
                 {.kind = sim::FindingKind::stall, .message = std::move(message)});
           })
      .def("add_failure", [](sim::Report& report, std::string message) {
        report.findings.push_back(
            {.kind = sim::FindingKind::rank_failed, .message = std::move(message)});
      });

  py::class_<parity::Errand>(module, "Errand")
      .def(py::init<std::string>())
      .def_property_readonly("guide",
                             [](const parity::Errand& errand) { return py::bytes(errand.guide); })
      .def_readonly("rerun", &parity::Errand::rerun)
      .def_readwrite("rounds", &parity::Errand::rounds)
      .def("encode", [](const parity::Errand& errand) {
        const sim::Bytes bytes = sim::wire::encode(errand);
        return py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      });
  module.def("check_parity", [](sim::Report& report, const parity::Errand& run,
                                const std::string& scratch, const py::function& reference,
                                std::string name, bool rank_by_rank, const sim::Controls& asked) {
    const auto launch = [&](parity::Errand errand) {
      return reference(std::move(errand)).cast<std::string>();
    };
    parity::check(run.folder, scratch, {launch, std::move(name), rank_by_rank},
                  report.exit_status() != 0)
        .add_to(report, asked.rules());
  });

  module.def("check_bits",
             [](sim::Report& report, const std::string& run, const std::string& reference,
                const std::string& name, const py::function& rerun, const sim::Controls& asked) {
               parity::check_bits(run, reference, name, [&] {
                 return rerun().cast<std::string>();
               }).add_to(report, asked.rules());
             });

  py::class_<sim::JobServer>(module, "JobServer")
      .def(py::init([](const sim::Topology& topology, int seats, bool release_ranks, double timeout,
                       const sim::Controls& asked, bool stalls_when_idle) {
             return std::make_unique<sim::JobServer>(
                 sim::ServerOptions{.topology = topology,
                                    .seats = seats,
                                    .release_ranks = release_ranks,
                                    .stall_seconds = timeout,
                                    .controls = asked,
                                    .stalls_when_idle = stalls_when_idle},
                 manyrank::fakecomm::make_network());
           }),
           py::arg("topology"), py::arg("seats"), py::arg("release_ranks"), py::arg("timeout"),
           py::arg("controls"), py::arg("stalls_when_idle"))
      .def_property_readonly("address", &sim::JobServer::address)
      .def_property_readonly("verdict_fd", &sim::JobServer::verdict_fd)
      .def("has_verdict", &sim::JobServer::has_verdict, WithoutGil())
      .def("has_exiting_ranks", &sim::JobServer::has_exiting_ranks, WithoutGil())
      .def(
          "rank_vanished",
          [](sim::JobServer& server, int seat) {
            server.rank_exited(seat, {sim::Exit::Cause::vanished});
          },
          WithoutGil())
      .def("start", &sim::JobServer::start)
      .def("stop", &sim::JobServer::stop, WithoutGil())
      .def("report", &sim::JobServer::report, WithoutGil())
      .def(
          "rank_exited",
          [](sim::JobServer& server, int seat, int status) {
            server.rank_exited(seat, status < 0 ? sim::Exit{sim::Exit::Cause::signal, -status}
                                                : sim::Exit{sim::Exit::Cause::status, status});
          },
          WithoutGil());
}
