#include "manyrank/sim/hosting.h"

#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <utility>

#include "manyrank/sim/coverage.h"
#include "manyrank/sim/os.h"

namespace manyrank::sim {
namespace {

struct Hosted {
  JobServer server;
  std::string report_path;
  Controls controls;
  int devices;
  pid_t host;
  std::time_t start = std::time(nullptr);
};

// A plain pointer, because a forked child must not destroy its copy.
Hosted* hosted = nullptr;

}  // namespace

std::string host_until_exit(const ServerOptions& options, std::unique_ptr<Fabric> fabric,
                            std::string report_path) {
  options.controls.check(options.topology.devices());
  if (options.controls.serial) {
    throw std::invalid_argument(
        "MANYRANK_SERIAL needs ranks that manyrank starts: use `manyrank run`");
  }
  hosted = new Hosted{{options, std::move(fabric)},
                      std::move(report_path),
                      options.controls,
                      options.topology.devices(),
                      getpid()};
  hosted->server.start();
  return hosted->server.address();
}

void finish_hosting(int status) {
  if (hosted == nullptr || hosted->host != getpid()) return;
  Hosted& job = *std::exchange(hosted, nullptr);
  Report report = job.server.stop();
  if (status == 0) check_coverage(report, job.devices, job.controls);
  int final_status = report.exit_status();
  if (status != 0 && report.findings.empty()) {
    report.add_failure("the program exited with status " + std::to_string(status));
    final_status = status;
  }
  std::cerr << report.to_text() << std::flush;
  const std::string errors = report.write(job.report_path, job.controls.trace, job.controls.html);
  std::cerr << errors << std::flush;
  if (!errors.empty() && final_status == 0) final_status = 1;
  os::remove_openmp_leftovers(job.start);
  if (final_status == status) return;
  (void)std::fflush(nullptr);
  _exit(final_status);
}

}  // namespace manyrank::sim
