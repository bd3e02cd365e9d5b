#include <gtest/gtest.h>

#include "manyrank/sim/explanation.h"
#include "manyrank/sim/request.h"
#include "manyrank/sim/topology.h"
#include "manyrank/sim/wire.h"

namespace manyrank::sim {
namespace {

TEST(Sizes, AreReadInTheUsualSpellings) {
  for (const char* text : {"2GiB", "2g", "2G", "2 Gi", "2048m", "2147483648", "2147483648B"}) {
    EXPECT_EQ(parse_size(text), 2147483648U) << text;
  }
  EXPECT_EQ(parse_size("2GB"), 2000000000U);
  EXPECT_EQ(parse_size("1.5k"), 1536U);
}

TEST(Sizes, NonsenseIsRefused) {
  for (const char* text : {"lots", "", "GiB", "-1g", "0", "2x", "2gg", "nan", "inf", "1e3", "2t"}) {
    EXPECT_THROW(parse_size(text), std::invalid_argument) << text;
  }
}

TEST(Topology, RanksMustFitTheNodes) {
  EXPECT_EQ(Topology::for_ranks(8, 2).devices_per_node, 4);
  EXPECT_THROW(Topology::for_ranks(8, 3), std::invalid_argument);
  EXPECT_THROW(Topology::for_ranks(0, 1), std::invalid_argument);
  EXPECT_THROW(Topology::for_ranks(65, 1), std::invalid_argument);
}

TEST(Explanation, FoldsRanksThatDidTheSame) {
  Explanation explanation;
  explanation.add(0, {"a.py", 41}, "this", /*odd_one=*/true);
  for (const int rank : {1, 2, 3, 5}) explanation.add(rank, {"a.py", 9}, "that");
  EXPECT_EQ(to_text(explanation.finish(FindingKind::deadlock, "headline", "Advice.")),
            "deadlock: headline\n"
            "  rank 0        a.py:41  this  <- the odd one out\n"
            "  ranks 1-3, 5  a.py:9   that\n"
            "  Advice.");
}

TEST(Report, SaysWhenNothingWasChecked) {
  EXPECT_EQ(Report().to_text(), "manyrank: nothing was checked: no NCCL call was made\n");
}

TEST(Report, SurvivesTextThatIsNotUtf8) {
  const Report report{.findings = {{.message = "a\xFF\"b"}}};
  EXPECT_NE(report.to_json().find("a\xEF\xBF\xBD\\\"b"), std::string::npos);
}

TEST(Wire, CarriesARequestAndRefusesHalfOfOne) {
  const Bytes bytes = wire::encode(Request(Fail{.error = "e", .site = {"f.py", 3}}));
  EXPECT_EQ(std::get<Fail>(wire::decode<Request>(bytes)).site, (Site{"f.py", 3}));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(wire::decode<Request>(std::span(bytes).first(size)), std::runtime_error);
  }
}

}  // namespace
}  // namespace manyrank::sim
