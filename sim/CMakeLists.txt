manyrank_component(sim)
target_link_libraries(manyrank_sim
  PUBLIC Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)

# Each unit compiles fmt and much of the standard library again, so there are only two.
get_target_property(sources manyrank_sim SOURCES)
list(LENGTH sources count)
math(EXPR half "(${count} + 1) / 2")
set_target_properties(manyrank_sim PROPERTIES UNITY_BUILD_BATCH_SIZE ${half})

# The page's files become one string in the library.
foreach(part page.html page.css page.js parity.js memory.js)
  string(MAKE_C_IDENTIFIER ${part} variable)
  file(READ page/${part} ${variable})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${part})
endforeach()
string(CONFIGURE "${page_html}" page @ONLY)
file(CONFIGURE OUTPUT generated/page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
target_include_directories(manyrank_sim PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
