// A thread's share of an operand, held in registers and moved in 16-byte packs.
#pragma once

#include "../tiles.h"

namespace fused::cuda {

// Which elements of a slice a thread holds, when the widest operand has kBytes per element.
// Packs are dealt out to the lanes in turn. Addresses play no part, so they cannot change a sum.
template <int kBytes>
struct Span {
  static constexpr int kPack = 16 / kBytes;
  static constexpr int kHeld = kBytes == 8 ? 4 : kTile / kThreads;

  int64_t start;
  int count, lanes, first;

  KERNEL_FN Span(Slice slice, int lane, int team)
      : start(slice.start), count(slice.count), lanes(team), first(lane * kPack) {}

  KERNEL_FN int index(int e) const { return first + e / kPack * kPack * lanes + e % kPack; }
  KERNEL_FN bool holds(int e) const { return index(e) < count; }
  KERNEL_FN bool reaches(int e) const { return holds(e - e % kPack); }
  KERNEL_FN bool done() const { return first >= count; }
  KERNEL_FN void advance(int chunks = 1) { first += chunks * kHeld * lanes; }
};

template <class T, class Span>
struct Fragment {
  using Value = std::remove_const_t<T>;
  static constexpr int kPack = Span::kPack, kHeld = Span::kHeld;
  struct alignas(kPack * sizeof(T)) Pack {
    Value at[kPack];
  };
  Pack packs[kHeld / kPack];

  KERNEL_FN Value& operator[](int e) { return packs[e / kPack].at[e % kPack]; }

  // Elements past the end of the slice, and all elements of a null operand, are zeros.
  KERNEL_FN void load(const T* data, const Span& span) {
    UNROLL for (Pack& pack : packs) pack = Pack{};
    if (!data) return;
    move(data, span, [](auto& held, const auto& memory) { held = memory; });
  }

  KERNEL_FN void store(T* data, const Span& span) {
    if constexpr (!std::is_const_v<T>) {
      move(data, span, [](const auto& held, auto& memory) { memory = held; });
    }
  }

 private:
  template <class Copy>
  KERNEL_FN void move(const T* data, const Span& span, Copy copy) {
    Value* base = const_cast<Value*>(data) + span.start;
#ifdef __CUDACC__
    // Hides the pointer from the optimizer, which would otherwise keep every pack's address in
    // registers from the load to the store.
    asm volatile("" : "+l"(base));
    __builtin_assume(__isGlobal(base));
#endif
    if (span.count % kPack == 0 && reinterpret_cast<uintptr_t>(base) % sizeof(Pack) == 0) {
      UNROLL for (int e = 0; e < kHeld; e += kPack) {
        if (span.holds(e)) copy(packs[e / kPack], *reinterpret_cast<Pack*>(base + span.index(e)));
      }
    } else {
      UNROLL for (int e = 0; e < kHeld; e += kPack) {
        Value* const memory = base + span.index(e);
        UNROLL for (int j = 0; j < kPack; ++j) {
          if (span.holds(e + j)) copy((*this)[e + j], memory[j]);
        }
      }
    }
  }
};

}  // namespace fused::cuda
