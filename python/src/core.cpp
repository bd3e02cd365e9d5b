// manyrank._core: a job's settings, its server and its report. It does not link LibTorch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "manyrank/fakecomm/network.h"
#include "manyrank/sim/coverage.h"
#include "manyrank/sim/hosting.h"
#include "manyrank/sim/job_server.h"
#include "manyrank/sim/job_setup.h"
#include "manyrank/sim/os.h"
#include "manyrank/sim/test_runner.h"
#include "parity.h"
#include "plans.h"
#include "replay.h"
#include "settings.h"

namespace py = pybind11;
namespace sim = manyrank::sim;

PYBIND11_MODULE(_core, module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  manyrank::bind_settings(module);
  py::list kinds;
  for (const std::string_view name : sim::kind_names()) kinds.append(name);
  module.attr("KINDS") = kinds;
  py::register_exception<sim::InternalError>(module, "InternalError", PyExc_RuntimeError);
  module.def("adopt_orphans", &sim::os::adopt_orphans);
  module.def("signal_when_orphaned", &sim::os::signal_when_orphaned);
  module.def("remove_openmp_leftovers", &sim::os::remove_openmp_leftovers);
  module.def("keep_loopback_numeric", &sim::os::keep_loopback_numeric);
  module.def("report_internal_error", &sim::report_internal_error, WithoutGil());
  module.def(
      "report_invalid_launch",
      [](const std::string& server, std::string message, std::string file, int line,
         bool is_warning) {
        sim::report_invalid_launch(server, std::move(message), {std::move(file), line}, is_warning);
      },
      WithoutGil());
  // The size of a device, and what is free on each of a node's.
  module.def("read_device_memory", [](const std::string& server, int node) {
    const sim::Membership guest = sim::join_job(server, node, {});
    std::vector<std::uint64_t> free(guest.topology.devices_per_node);
    for (int device = 0; device < std::ssize(free); ++device)
      free[device] = guest.memory.available(device);
    return std::pair(guest.topology.device_memory, free);
  });
  module.def("host_own_job", [](const sim::Settings& settings) {
    return sim::host_own_job(settings, manyrank::fakecomm::make_network());
  });
  module.def("explore_seeds",
             [](std::uint64_t first, std::uint64_t count, const py::function& run) {
               sim::Exploration result = sim::explore_seeds(
                   first, count, [&](std::uint64_t seed) { return run(seed).cast<sim::Report>(); });
               return std::pair(std::move(result.report), result.last_seed);
             });
  module.def("finish_hosting", &sim::finish_hosting);
  manyrank::bind_plans(module);
  manyrank::bind_replay(module);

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
      .def_property_readonly("missed_ranks",
                             [](const sim::Report& report) {
                               py::list all;
                               for (const auto& [rank, peer, group] : report.missed_ranks) {
                                 all.append(py::make_tuple(rank, peer, group));
                               }
                               return all;
                             })
      .def("check_coverage", &sim::check_coverage)
      .def_property_readonly(
          "first_finding",
          [](const sim::Report& report) {
            return py::bytes(report.findings.empty() ? "" : to_text(report.findings.front()));
          })
      .def_property_readonly("exit_status", &sim::Report::exit_status)
      .def("to_json", [](const sim::Report& report) { return py::bytes(report.to_json()); })
      .def("to_text", [](const sim::Report& report) { return py::bytes(report.to_text()); })
      .def("write",
           [](const sim::Report& report, const sim::Settings& settings) {
             const sim::Controls& controls = settings.controls;
             return py::bytes(report.write(settings.report, controls.trace, controls.html));
           })
      .def("add_notice",
           [](sim::Report& report, std::string text) { report.notices.insert(std::move(text)); })
      .def("add_stall",
           [](sim::Report& report, std::string message) {
             report.findings.push_back(
                 {.kind = sim::FindingKind::stall, .message = std::move(message)});
           })
      .def("add_failure", &sim::Report::add_failure)
      .def("add_failed_step", [](sim::Report& report, std::string message, std::string file,
                                 int line) {
        sim::Finding finding{.kind = sim::FindingKind::rank_failed, .message = std::move(message)};
        if (line != 0) finding.sites.push_back({0, {std::move(file), line}});
        report.findings.push_back(std::move(finding));
      });

  py::class_<sim::TestRunner>(module, "TestRunner")
      .def(py::init<std::string>(), WithoutGil())
      .def("begin", &sim::TestRunner::begin, WithoutGil())
      .def(
          "fail",
          [](sim::TestRunner& runner, std::string file, int line, std::string error) {
            runner.fail({std::move(file), line}, std::move(error));
          },
          WithoutGil())
      .def("report", &sim::TestRunner::report, WithoutGil());

  manyrank::bind_parity(module);

  py::class_<sim::JobServer>(module, "JobServer")
      .def(py::init([](const sim::Settings& settings, int forked_ranks, bool stalls_when_idle,
                       bool separates_worlds) {
             sim::ServerOptions options = sim::server_options_for(settings);
             options.seats = forked_ranks;
             options.release_ranks = false;  // the Python host kills the ranks itself
             options.stalls_when_idle = stalls_when_idle;
             options.separates_worlds = separates_worlds;
             return std::make_unique<sim::JobServer>(options, manyrank::fakecomm::make_network());
           }),
           py::arg("settings"), py::arg("forked_ranks"), py::arg("stalls_when_idle"),
           py::arg("separates_worlds") = false)
      .def_property_readonly("address", &sim::JobServer::address)
      .def_property_readonly("verdict_fd", &sim::JobServer::verdict_fd)
      .def("has_verdict", &sim::JobServer::has_verdict, WithoutGil())
      .def("has_exiting_ranks", &sim::JobServer::has_exiting_ranks, WithoutGil())
      .def(
          "rank_vanished",
          [](sim::JobServer& server, int rank) {
            server.rank_exited(rank, {sim::Exit::Cause::vanished});
          },
          WithoutGil())
      .def("progress", &sim::JobServer::progress, WithoutGil())
      .def("start", &sim::JobServer::start)
      .def("stop", &sim::JobServer::stop, WithoutGil())
      .def("report", &sim::JobServer::report, WithoutGil())
      .def(
          "rank_exited",
          [](sim::JobServer& server, int rank, int status) {
            server.rank_exited(rank, status < 0 ? sim::Exit{sim::Exit::Cause::signal, -status}
                                                : sim::Exit{sim::Exit::Cause::status, status});
          },
          WithoutGil());
}
