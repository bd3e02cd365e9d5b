# One folder of the project as a library, manyrank::<name>, with its headers under include/.
function(manyrank_component name)
  add_library(manyrank_${name} STATIC ${ARGN})
  add_library(manyrank::${name} ALIAS manyrank_${name})
  target_include_directories(manyrank_${name} PUBLIC include PRIVATE src)
endfunction()
