// Runs the suite on the instruction set that OCTAVO_ISA names, or says that this processor lacks
// it.

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

#include "octavo/runtime.h"

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&argc, argv);
  std::cout << "ISA: " << octavo::cpu_isa() << '\n';
  const char* wanted = std::getenv("OCTAVO_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (wanted != nullptr && octavo::cpu_isa() != wanted) return kSkipped;
  octavo::set_num_threads(2);
  return RUN_ALL_TESTS();
}
