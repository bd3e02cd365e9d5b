// The page is a fixed template and one JSON value. Its script puts that into the document as text.

#include <fstream>
#include <nlohmann/json.hpp>

#include "manyrank/sim/explanation.h"
#include "manyrank/sim/report.h"

namespace manyrank::sim {
namespace {

constexpr std::string_view kPage =
#include "page.inc"
    ;
constexpr std::string_view kDataMark = "{{data}}";
constexpr int kLinesAround = 2;

nlohmann::json excerpt_of(const Site& site, std::vector<int> ranks) {
  nlohmann::json excerpt{{"title", name_site(site)},
                         {"ranks", name_ranks(std::move(ranks))},
                         {"line", site.line},
                         {"lines", nlohmann::json::array()}};
  std::ifstream file(site.file);
  std::string text;
  for (int line = 1; site.line > 0 && line <= site.line + kLinesAround && std::getline(file, text);
       ++line) {
    if (line >= site.line - kLinesAround)
      excerpt["lines"].push_back(nlohmann::json::array({line, text}));
  }
  return excerpt;
}

nlohmann::json excerpts_of(const Finding& finding) {
  std::map<Site, std::vector<int>> ranks;
  for (const auto& [rank, site] : finding.sites) ranks[site].push_back(rank);
  auto excerpts = nlohmann::json::array();
  for (const auto& [site, there] : ranks) excerpts.push_back(excerpt_of(site, there));
  return excerpts;
}

}  // namespace

std::string Report::to_html() const {
  auto sources = nlohmann::json::array();
  for (const auto* list : {&findings, &warnings}) {
    for (const Finding& finding : *list) sources.push_back(excerpts_of(finding));
  }
  const std::string data = R"({"report":)" + to_json() + R"(,"trace":)" +
                           (trace.empty() ? "null" : trace) + R"(,"sources":)" +
                           sources.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) +
                           "}";
  const std::size_t mark = kPage.find(kDataMark);
  std::string page(kPage.substr(0, mark));
  // Only a '<' can end a script element. In JSON it occurs only within strings.
  for (const char letter : data)
    page += letter == '<' ? std::string_view("\\u003c") : std::string_view(&letter, 1);
  return page.append(kPage.substr(mark + kDataMark.size()));
}

}  // namespace manyrank::sim
