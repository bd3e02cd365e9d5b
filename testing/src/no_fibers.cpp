#include "hosts.h"

namespace manyrank {

void run_fibers(sim::LocalJob& /*job*/, int /*ranks*/, const Life& /*live*/) {
  throw std::invalid_argument("this manyrank was built with MANYRANK_FIBERS=OFF");
}

}  // namespace manyrank
