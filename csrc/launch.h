// What the Python module calls.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace cubic {

struct Launch {
  std::string_view pass, weights, state;  // a pass's name, and two dtype names
  int64_t blocks;
  const void* args;      // in host memory: the pass's Args, except for its table
  const int64_t* table;  // on the device
};

namespace cpu {
void launch(const Launch& launch, int threads);
}

namespace cuda {
void launch(const Launch& launch, int device, void* stream);
// Why the kernels cannot run on this device, or an empty string if they can.
std::string obstacle(int device);
}  // namespace cuda

}  // namespace cubic
