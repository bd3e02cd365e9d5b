#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "manyrank/sim/match.h"
#include "manyrank/sim/request.h"

namespace manyrank::sim {

// Compares the process groups that the ranks of each world create, in order.
class GroupLog {
 public:
  void enrol(ContextId context, const Identify& self);
  // A fault has struck the context. From now on, ranks of its worlds may end without a group that
  // the survivors create.
  void note_fault(ContextId context);
  // Both return the groups on which all ranks have now spoken, and disagree.
  std::vector<Remark> declare(ContextId context, const DeclareGroup& request, Site site);
  std::vector<Remark> leave(ContextId context);
  // The same with the ranks that have spoken so far, for a job that cannot go on.
  std::vector<Remark> close();

 private:
  struct Claim {
    std::vector<int> members;
    Site site;
    bool needs_outsiders = false;
  };
  struct World {
    int size = 0;
    std::map<int, int> declared;               // by rank
    std::map<int, std::map<int, Claim>> open;  // by the group's number, then by rank
    std::map<ContextId, int> ranks;
    std::set<int> finished;
    bool has_fault = false;
  };

  static std::vector<Remark> review(World& world, bool partial);
  static std::optional<Remark> compare(const World& world, int number,
                                       const std::map<int, Claim>& claims);

  std::map<std::string, World> worlds_;
};

}  // namespace manyrank::sim
