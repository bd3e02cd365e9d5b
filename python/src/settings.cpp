#include "settings.h"

#include <pybind11/stl.h>

#include "manyrank/fakecomm/nccl_log.h"
#include "manyrank/sim/job_setup.h"

namespace manyrank {
namespace {

namespace py = pybind11;

// An error may quote a path or a variable, which need not be UTF-8.
void translate_bad_value(std::exception_ptr thrown) {  // NOLINT(performance-*): pybind11's type
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const std::invalid_argument& error) {
    const auto text = py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(error.what()));
    PyErr_SetObject(PyExc_ValueError, text.ptr());
  }
}

// Each rank reads the profile for itself. A mistake in it should stop the job before it starts.
sim::Settings with_checked_profile(sim::Settings settings, const sim::Variables& variables = {}) {
  fakecomm::Profile::from_environment();
  if (const auto like = variables.text(sim::variable::kLike)) fakecomm::read_nccl_log(*like);
  return settings;
}

void bind_parts_of_settings(py::module_& module) {
  py::class_<sim::Topology>(module, "Topology")
      .def(py::init(&sim::Topology::for_ranks), py::arg("ranks"), py::arg("nodes") = 1)
      .def_readonly("nodes", &sim::Topology::nodes)
      .def_readonly("devices_per_node", &sim::Topology::devices_per_node)
      .def_property_readonly("devices", &sim::Topology::devices)
      .def_readwrite("device_memory", &sim::Topology::device_memory)
      .def_readwrite("poison", &sim::Topology::poison);

  py::class_<sim::Controls>(module, "Controls")
      .def_readwrite("serial", &sim::Controls::serial)
      .def_readwrite("seed", &sim::Controls::seed)
      .def_readwrite("on_gpu", &sim::Controls::on_gpu)
      .def_readonly("dry_run", &sim::Controls::dry_run)
      .def_readwrite("running_ranks", &sim::Controls::running_ranks)
      .def_readwrite("may_add_ranks", &sim::Controls::may_add_ranks)
      .def_property_readonly("html", [](const sim::Controls& self) { return py::bytes(self.html); })
      .def_property_readonly("has_faults",
                             [](const sim::Controls& self) { return !self.fault_list().empty(); })
      .def_property_readonly("has_oom_fault",
                             [](const sim::Controls& self) {
                               return std::ranges::count(self.fault_list(), sim::Fault::Kind::oom,
                                                         &sim::Fault::kind) != 0;
                             })
      .def("rules_only", &sim::Controls::rules_only);
}

void bind_job_address(py::module_& module) {
  py::class_<sim::JobAddress>(module, "JobAddress")
      .def(py::init<std::string, int, int, bool>(), py::arg("server"), py::arg("devices"),
           py::arg("node"), py::arg("on_gpu") = false)
      .def_static("from_environment", &sim::JobAddress::from_environment)
      .def_readonly("server", &sim::JobAddress::server)
      .def_readonly("devices", &sim::JobAddress::devices)
      .def_readonly("node", &sim::JobAddress::node)
      .def_readonly("on_gpu", &sim::JobAddress::on_gpu)
      .def_property_readonly(
          "is_on_real_card",
          [](const sim::JobAddress& self) { return self.on_gpu && !sim::is_gpu_emulated(); })
      .def("variables", &sim::JobAddress::variables);
}

}  // namespace

void bind_settings(py::module_& module) {
  using Options = sim::Variables::Options;
  py::register_local_exception_translator(translate_bad_value);

  module.attr("MAX_DEVICES_PER_NODE") = sim::kMaxDevicesPerNode;
  module.attr("VARIABLES") = sim::variable::kAll;
  module.def("parse_size", &sim::parse_size);
  module.def("format_size", &sim::format_size);
  module.def("claim_outputs", [](Options options, const std::vector<std::string>& command) {
    sim::claim_outputs(sim::Variables(std::move(options)), command);
  });
  module.def("require_writable", &sim::require_writable);
  bind_parts_of_settings(module);
  bind_job_address(module);

  py::class_<sim::Settings>(module, "Settings")
      .def(py::init<sim::Topology, double, std::string, sim::Controls>())
      .def_static("read",
                  [](Options options, const sim::Topology& cluster, int ranks) {
                    const sim::Variables variables(std::move(options));
                    return with_checked_profile(sim::Settings::read(variables, cluster, ranks),
                                                variables);
                  })
      .def_static("for_own_job",
                  [](const std::vector<std::string>& command) {
                    return with_checked_profile(sim::Settings::for_own_job(command));
                  })
      .def_readonly("topology", &sim::Settings::topology)
      .def_readonly("timeout", &sim::Settings::timeout_seconds)
      .def_property_readonly("report",
                             [](const sim::Settings& self) { return py::bytes(self.report); })
      .def_readonly("controls", &sim::Settings::controls)
      .def("refuse_serial", &sim::Settings::refuse_serial)
      .def("address_at", [](const sim::Settings& self, std::string server) {
        return sim::address_of(std::move(server), self);
      });
}

}  // namespace manyrank
