// From the names in a Launch to the instantiation of a pass.
#pragma once

#include <stdexcept>

#include "adacn/passes.h"
#include "adacubic/estimate.h"
#include "adacubic/trial.h"
#include "launch.h"

namespace fused {

using api::Launch;

template <class Args>
Args read_args(const Launch& launch) {
  Args args;
  memcpy(&args, launch.args, sizeof args);
  args.table = launch.table;
  return args;
}

template <class W, class S, class Run>
bool dispatch_adacn(const Launch& launch, Run& run) {
  using namespace adacn;
  const auto match = [&](std::string_view name, auto pass) {
    return launch.pass == name && (run(pass, read_args<Args>(launch)), true);
  };
  return match("adacn_norm", Norm<W>{}) || match("adacn_prepare", Prepare<Wide<W>>{}) ||
         match("adacn_dot", Dot<W, S>{}) || match("adacn_reduce", Reduce{}) ||
         match("adacn_total", Total<Wide<W>>{}) || match("adacn_update", Update<W, S>{}) ||
         match("adacn_commit", Commit<Wide<W>>{});
}

template <class A, class Run>
bool dispatch_adacubic(const Launch& launch, Run& run) {
  using namespace adacubic;
  const auto match = [&](std::string_view name, auto pass) {
    return launch.pass == name && (run(pass, read_args<Args>(launch)), true);
  };
  return match("adacubic_probe", Probe<A>{}) || match("adacubic_accumulate", Accumulate<A>{}) ||
         match("adacubic_gather", Gather<A>{}) || match("adacubic_average", Average<A>{}) ||
         match("adacubic_survey", Survey<A>{}) || match("adacubic_bracket", Bracket{}) ||
         match("adacubic_measure", Measure<A>{}) || match("adacubic_narrow", Narrow{}) ||
         match("adacubic_trial", Trial<A>{}) || match("adacubic_verdict", Verdict{}) ||
         match("adacubic_settle", Settle<A>{});
}

template <class W, class Run>
bool dispatch_state(const Launch& launch, Run& run) {
  if constexpr (std::is_same_v<Wide<W>, float>) {
    if (launch.state == "bfloat16") return dispatch_adacn<W, BFloat16>(launch, run);
  }
  if constexpr (std::is_same_v<Wide<W>, W>) {
    if (dispatch_adacubic<W>(launch, run)) return true;
  }
  return dispatch_adacn<W, Wide<W>>(launch, run);
}

// Calls run(Pass{}, args).
template <class Run>
void dispatch(const Launch& launch, Run run) {
  if (launch.weights == "float32" && dispatch_state<float>(launch, run)) return;
  if (launch.weights == "bfloat16" && dispatch_state<BFloat16>(launch, run)) return;
  if (launch.weights == "float16" && dispatch_state<Half>(launch, run)) return;
  if (launch.weights == "float64" && dispatch_state<double>(launch, run)) return;
  throw std::invalid_argument("no pass " + std::string(launch.pass) + " for " +
                              std::string(launch.weights));
}

}  // namespace fused
