# Lowers a release build's -O3 for code whose speed matters less than the time to compile it.
function(manyrank_optimize target level)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:${level}>)
endfunction()

# One folder of the project, with its headers under include/ and its sources under src/. It sees
# only the folders that it links, and all of them together make libmanyrank.
function(manyrank_component name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
  add_library(manyrank_${name} OBJECT ${sources})
  target_include_directories(manyrank_${name} PUBLIC include PRIVATE src)
  # Lets calls within the library be inlined.
  target_compile_options(manyrank_${name} PRIVATE -fno-semantic-interposition)
  target_sources(manyrank PRIVATE $<TARGET_OBJECTS:manyrank_${name}>)
  target_include_directories(manyrank PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
endfunction()

add_library(manyrank SHARED)
add_library(manyrank::manyrank ALIAS manyrank)
target_compile_features(manyrank PUBLIC cxx_std_20)
target_include_directories(manyrank PUBLIC $<INSTALL_INTERFACE:include>)
target_link_libraries(manyrank PUBLIC Threads::Threads PRIVATE hwy::hwy ${CMAKE_DL_LIBS})
target_link_options(manyrank PRIVATE LINKER:-Bsymbolic-functions)
set_target_properties(manyrank PROPERTIES INSTALL_RPATH "$ORIGIN")
