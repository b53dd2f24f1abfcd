// What the Python module calls.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace api {

struct Launch {
  std::string_view pass;
  std::string_view weights, gradients, state;  // dtype names
  int64_t blocks;
  const void* args;      // in host memory: the pass's Args, except for its table
  const int64_t* table;  // on the device
};

// Those that this CPU has, the best last.
std::vector<std::string_view> instruction_sets();
void launch_cpu(const Launch& launch, std::string_view instruction_set, int threads);

void launch_cuda(const Launch& launch, int device, void* stream);
// Why the kernels cannot run on this device, or an empty string if they can.
std::string cuda_obstacle(int device);

}  // namespace api
