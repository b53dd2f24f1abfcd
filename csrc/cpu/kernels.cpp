// The passes, for one thread. The build compiles this file once per instruction set, each time with
// `fused` defined as another name, so that the linker cannot mix the copies.
#include "../dispatch.h"
#include "adacn_update.h"

namespace fused::cpu {
namespace {

template <class Pass, class Args>
[[gnu::flatten]] void run_blocks(const Launch& launch, int64_t first, int64_t end) {
  const Args args = read_args<Args>(launch);
  for (Block block{first}; block.index < end; ++block.index) Pass::run(block, args);
}

}  // namespace

api::Kernel find_kernel(const Launch& launch) {
  api::Kernel kernel = nullptr;
  dispatch(launch,
           [&](auto pass, auto args) { kernel = run_blocks<decltype(pass), decltype(args)>; });
  return kernel;
}

}  // namespace fused::cpu
