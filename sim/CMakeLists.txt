manyrank_component(sim
  src/access.cpp
  src/card.cpp
  src/code_site.cpp
  src/context.cpp
  src/context_card.cpp
  src/context_checks.cpp
  src/context_faults.cpp
  src/controls.cpp
  src/coverage.cpp
  src/deadlock.cpp
  src/device_memory.cpp
  src/docket.cpp
  src/engine.cpp
  src/engine_findings.cpp
  src/explanation.cpp
  src/group_log.cpp
  src/heap.cpp
  src/history.cpp
  src/hosting.cpp
  src/job_client.cpp
  src/job_server.cpp
  src/local_job.cpp
  src/order_check.cpp
  src/os_linux.cpp
  src/os_linux_names.cpp
  src/os_linux_threads.cpp
  src/output_files.cpp
  src/page.cpp
  src/report.cpp
  src/shadow.cpp
  src/stacks.cpp
  src/stream_check.cpp
  src/timeline.cpp
  src/topology.cpp
  src/trace_events.cpp
  src/visible_devices.cpp
  src/wait_graph.cpp)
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
