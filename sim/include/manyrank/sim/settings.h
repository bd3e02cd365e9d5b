#pragma once

// What the user asks of a job, through variables or options. variables.h has the syntax and the
// default of each field. All readers throw std::invalid_argument for a bad value.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "manyrank/sim/controls.h"
#include "manyrank/sim/topology.h"
#include "manyrank/sim/variables.h"

namespace manyrank::sim {

// For a job whose ranks are processes.
struct Settings {
  Topology topology;             // MANYRANK_MEMORY and MANYRANK_POISON
  double timeout_seconds = 600;  // MANYRANK_TIMEOUT: until a stall; 0 is never
  std::string report;            // MANYRANK_REPORT: an absolute path, or empty
  Controls controls;             // the variables that variables.h lists for it

  // For `ranks` ranks on the nodes and devices of `cluster`. Also refuses an output file that
  // could not be written when the job ends.
  static Settings read(const Variables& variables, const Topology& cluster, int ranks);

  // For the job that MANYRANK_DEVICES asks this process to host. Claims its output files first.
  // `command` is this process's command line.
  static Settings for_own_job(const std::vector<std::string>& command);

  // Call for a job whose ranks another program starts, since those cannot be run one at a time.
  void refuse_serial() const;
};

// Calls claim() of output_files.h for the report, the trace and the page. Call it before any other
// check, so that an earlier run's report does not outlive a refused command.
void claim_outputs(const Variables& variables, const std::vector<std::string>& command);

// Refuses now a file that could not be written later. `what` names its contents, like "report".
void require_writable(std::string_view what, const std::string& file);

// What manyrank's own variables change in a fakecomm::Profile. Empty fields change nothing.
struct ReductionSettings {
  std::optional<std::size_t> order;     // MANYRANK_ORDER: the value of a fakecomm::Order
  std::uint64_t seed = 0;               // MANYRANK_SEED
  std::vector<std::vector<int>> rings;  // MANYRANK_RING
  std::optional<int> nccl_version;      // MANYRANK_NCCL_VERSION, as NCCL_VERSION_CODE
  std::optional<int> architecture;      // MANYRANK_ARCH
  std::string like;                     // MANYRANK_LIKE

  static ReductionSettings from_environment();
};

// Whether MANYRANK_CARD asks for an emulated GPU in place of the real one. Never throws.
bool is_gpu_emulated();

// Whether MANYRANK_DEVICES asks for a job. Never throws.
bool is_own_job_requested();

// Whether this process is in a job on the GPU, or would host one. Never throws.
bool is_gpu_job_requested();

}  // namespace manyrank::sim
