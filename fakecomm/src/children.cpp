#include "children.h"

#include <algorithm>

namespace manyrank::fakecomm {

std::vector<Child> children_of(const Clique& parent) {
  const auto wish = [&](int rank) -> const Split& {
    return *parent.members[rank].collectives.front().split;
  };
  std::map<int, std::vector<int>> by_color;
  for (int rank = 0; rank < parent.size(); ++rank) {
    if (!parent.members[rank].is_absent) by_color[wish(rank).color].push_back(rank);
  }
  by_color.erase(Communicator::kNoColor);

  std::vector<Child> children;
  for (auto& [color, ranks] : by_color) {
    std::ranges::stable_sort(ranks, {}, [&](int rank) { return wish(rank).key; });
    const Split& first = wish(ranks.front());
    // An absent member has no color, so the others' word for it must do.
    for (int place = 0; place < std::ssize(first.members); ++place) {
      if (!parent.members.at(first.members[place]).is_absent) continue;
      ranks.insert(ranks.begin() + std::min<std::ptrdiff_t>(place, std::ssize(ranks)),
                   first.members[place]);
    }
    Clique child{.name = first.name, .profile = parent.profile};
    for (const int rank : ranks) {
      const Member& member = parent.members[rank];
      child.members.push_back(member.is_absent
                                  ? Member::absent(member.job_rank)
                                  : Member{member.context, wish(rank).child, member.job_rank,
                                           member.node, member.device});
    }
    children.push_back({std::move(child), std::move(ranks)});
  }
  return children;
}

}  // namespace manyrank::fakecomm
