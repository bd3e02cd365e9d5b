#pragma once

// Sites in compiled code. A call notes only its address; the line is looked up for a finding.

#include <initializer_list>
#include <string_view>

#include "manyrank/sim/ids.h"

namespace manyrank::sim {

// The site of the call that will return to this address.
Site site_of_call(const void* return_address);

// The innermost call on the stack from a binary whose file name begins with none of these.
Site site_outside(std::initializer_list<std::string_view> libraries);

// With debug information and addr2line, the source line. Otherwise "binary+0xADDRESS", at line 0.
Site source_line_of(const Site& site);

}  // namespace manyrank::sim
