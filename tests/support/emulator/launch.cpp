// csrc/cuda/launch.cu's job, on fibers. The result is an error message, or null.
#include "fibers.h"
//
#include "cuda/kernel.cuh"

extern "C" [[gnu::visibility("default")]] const char* launch(const char* pass, const char* weights,
                                                             const char* gradients,
                                                             const char* state, int64_t blocks,
                                                             const void* args,
                                                             const int64_t* table) {
  static std::string message;
  try {
    fused::dispatch({pass, weights, gradients, state, blocks, args, table}, [&](auto pass,
                                                                                auto args) {
      fibers::launch(blocks, fused::kThreads, [&] { fused::cuda::kernel<decltype(pass)>(args); });
    });
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
