// Runs a pass on a GPU.
#include <cuda_runtime.h>

#include "kernel.cuh"

namespace api {
namespace {

using namespace cubic;
using cubic::cuda::kernel;

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // clears it, unless it is sticky
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

}  // namespace

void launch_cuda(const Launch& launch, int device, void* stream) {
  const OnDevice guard(device);
  dispatch(launch, [&](auto pass, auto args) {
    void* arguments[] = {&args};
    check(cudaLaunchKernel(kernel<decltype(pass), decltype(args)>, dim3(launch.blocks),
                           dim3(kThreads), arguments, 0, static_cast<cudaStream_t>(stream)));
  });
}

std::string cuda_obstacle(int device) {
  try {
    const OnDevice guard(device);
    cudaFuncAttributes attributes;  // loads the code, so a driver or GPU that cannot run it fails
    check(cudaFuncGetAttributes(&attributes, kernel<adacn::Reduce, adacn::Args>));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace api
