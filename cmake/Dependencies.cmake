# Highway, fmt and nlohmann/json come from the system or the active environment. A bare
# `pip install` often has neither, so they are then fetched from conda-forge into the build folder.

macro(manyrank_find_libraries)
  find_package(hwy CONFIG QUIET)
  find_package(fmt CONFIG QUIET)
  find_package(nlohmann_json CONFIG QUIET)
  if(hwy_FOUND AND fmt_FOUND AND nlohmann_json_FOUND)
    set(libraries_found TRUE)
  else()
    set(libraries_found FALSE)
  endif()
endmacro()

set(fetched ${CMAKE_BINARY_DIR}/dependencies)
list(APPEND CMAKE_PREFIX_PATH ${fetched})
manyrank_find_libraries()

if(NOT libraries_found)
  find_program(CONDA_TOOL NAMES micromamba mamba conda)
  if(CONDA_TOOL)
    message(STATUS "Fetching Highway, fmt and nlohmann/json from conda-forge")
    execute_process(COMMAND ${CONDA_TOOL} create --yes --quiet --prefix ${fetched}
                            --override-channels --channel conda-forge libhwy fmt nlohmann_json)
    manyrank_find_libraries()
  endif()
endif()

if(NOT libraries_found)
  message(FATAL_ERROR "manyrank needs Highway, fmt and nlohmann/json. On Debian or Ubuntu:\n"
                      "  sudo apt-get install libhwy-dev libfmt-dev nlohmann-json3-dev")
endif()

find_package(Threads REQUIRED)
