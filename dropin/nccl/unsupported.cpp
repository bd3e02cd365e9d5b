// The rest of libnccl's symbols, so that any program loads. In the C calling convention a function
// may ignore its arguments, so none of these declares them.

#include "api.h"

using namespace manyrank::nccl;

namespace {

void refuse() {
  throw Error(ncclInvalidUsage,
              "manyrank does not simulate this; NCCL's device API in particular needs a real GPU");
}

void refuse_fatally() {
  session().fail(manyrank::sim::FindingKind::rank_failed, Caller::current().device,
                 "NCCL's device API cannot run on manyrank's CPU devices");
}

}  // namespace

extern "C" {

// As wide as an ncclTeam_t. Its first member is what a function that returns an int gives.
struct Zeros {
  int first, second, third;
};

#define REFUSED(name) \
  ncclResult_t name() { return guarded(#name, refuse); }
#define FATAL(name)                 \
  Zeros name() {                    \
    guarded(#name, refuse_fatally); \
    return {};                      \
  }
#define IDLE(name) \
  void name() {}
#include "unsupported.def"
}
