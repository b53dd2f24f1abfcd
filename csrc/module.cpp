// The Python module adacn_cuda._C.
#include <pybind11/stl.h>

#include "launch.h"
#include "tensors.h"

namespace py = pybind11;
using api::Launch;
using std::string_view;

static Launch describe(string_view pass, string_view weights, string_view state, int64_t blocks,
                       uintptr_t args, uintptr_t table) {
  return {pass,
          weights,
          state,
          blocks,
          reinterpret_cast<const void*>(args),
          reinterpret_cast<const int64_t*>(table)};
}

PYBIND11_MODULE(_C, module) {
  [[maybe_unused]] const DLPackExchangeAPI* torch = fused::exchange_api();

  py::class_<fused::Reader>(module, "Reader", py::module_local())
      .def(py::init<const py::list&>())
      .def("unchanged", &fused::Reader::unchanged)
      .def("read", &fused::Reader::read);

  module.def("instruction_sets", &api::instruction_sets);
  module.def("launch_cpu",
             [](string_view isa, string_view pass, string_view weights, string_view state,
                int64_t blocks, uintptr_t args, uintptr_t table, int threads) {
               const py::gil_scoped_release released;
               api::launch_cpu(describe(pass, weights, state, blocks, args, table), isa, threads);
             });

#ifdef WITH_CUDA
  module.def("launch_cuda", [torch](string_view pass, string_view weights, string_view state,
                                    int64_t blocks, uintptr_t args, uintptr_t table, int device) {
    void* stream;
    if (torch->current_work_stream(kDLCUDA, device, &stream) != 0) throw py::error_already_set();
    api::launch_cuda(describe(pass, weights, state, blocks, args, table), device, stream);
  });
  module.def("cuda_obstacle", &api::cuda_obstacle);
#endif
}
