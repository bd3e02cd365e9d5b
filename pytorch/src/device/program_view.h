#pragma once

#include <string>

#include "manyrank/sim/ids.h"

namespace manyrank::pytorch {

// What only the program's language can tell about the calling thread. These answers are for C++.
class ProgramView {
 public:
  virtual ~ProgramView() = default;

  // The line that reads a value from a device. Unknown if PyTorch or manyrank reads it for itself.
  virtual sim::Site reading_line() { return {}; }
  // Whether PyTorch is making text of a tensor.
  virtual bool is_printing() { return false; }
  // The module for which a library makes a collective, such as "DDP(Net)", if there is one.
  virtual std::string owner_of_call() { return {}; }
  // Whether the program might catch an error of Gloo, or a timeout, that is raised here, and go on.
  virtual bool may_catch() { return true; }

  // Set once, before any rank runs.
  static ProgramView*& current() {
    static auto* view = new ProgramView;
    return view;
  }
};

}  // namespace manyrank::pytorch
