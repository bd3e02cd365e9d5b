manyrank_component(sim
  src/code_site.cpp
  src/context.cpp
  src/deadlock.cpp
  src/device_memory.cpp
  src/engine.cpp
  src/explanation.cpp
  src/heap.cpp
  src/hosting.cpp
  src/job_client.cpp
  src/job_server.cpp
  src/local_job.cpp
  src/os_linux.cpp
  src/report.cpp
  src/topology.cpp
  src/wait_graph.cpp)
target_link_libraries(manyrank_sim
  PUBLIC Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)
