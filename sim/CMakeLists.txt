manyrank_component(sim
  src/checks/coverage.cpp
  src/checks/deadlock.cpp
  src/checks/group_log.cpp
  src/checks/history.cpp
  src/checks/order_check.cpp
  src/checks/wait_graph.cpp
  src/config/controls.cpp
  src/config/topology.cpp
  src/config/visible_devices.cpp
  src/engine/engine.cpp
  src/engine/engine_findings.cpp
  src/engine/pending_findings.cpp
  src/hosts/hosting.cpp
  src/hosts/job_client.cpp
  src/hosts/job_server.cpp
  src/hosts/local_job.cpp
  src/memory/access.cpp
  src/memory/card.cpp
  src/memory/device_memory.cpp
  src/memory/heap.cpp
  src/os/code_site.cpp
  src/os/linux.cpp
  src/os/linux_names.cpp
  src/os/linux_threads.cpp
  src/os/stacks.cpp
  src/rank/access_log.cpp
  src/rank/context.cpp
  src/rank/context_card.cpp
  src/rank/context_checks.cpp
  src/rank/context_faults.cpp
  src/rank/stream_check.cpp
  src/report/explanation.cpp
  src/report/output_files.cpp
  src/report/page.cpp
  src/report/report.cpp
  src/report/timeline.cpp
  src/report/trace_events.cpp)
target_link_libraries(manyrank_sim
  PUBLIC Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)

# The page's three files become one string in the library.
foreach(part html css js)
  file(READ page/page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.${part})
endforeach()
string(CONFIGURE "${page_html}" page @ONLY)
file(CONFIGURE OUTPUT generated/page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
target_include_directories(manyrank_sim PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
