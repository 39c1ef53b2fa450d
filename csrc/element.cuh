// Element types, and 16-byte vectors of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#define ENCFUSE_DEVICE __device__ __forceinline__

namespace encfuse {

using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
struct tf32;  // as a product's operand: fp32 that the user allows the tensor cores to round

template <class Operand>
struct Storage {
  using type = std::conditional_t<std::is_same_v<Operand, tf32>, f32, Operand>;
};
template <class Operand>
using Stored = Storage<Operand>::type;

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLog2E = 1.4426950408889634f;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
__host__ __device__ constexpr int least(int a, int b) { return a < b ? a : b; }

// Division by a run-time constant as one multiplication, for dividends below 2^31. The host fills it in.
struct Divisor {
  uint32_t value, multiplier, shift;

  ENCFUSE_DEVICE int quotient(int n) const { return uint64_t{uint32_t(n)} * multiplier >> shift; }

  // Returns `n % value`, and leaves `n / value` in `n`.
  ENCFUSE_DEVICE int peel(int& n) const {
    const int whole = n;
    n = quotient(whole);
    return whole - n * value;
  }
};

ENCFUSE_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that the value is uniform, which frees vector registers.
ENCFUSE_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

// The shuffle hides the address's origin, which ptxas would otherwise read again, slowly, in every loop.
template <class Layout>
ENCFUSE_DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return *static_cast<Layout*>(
      __cvta_shared_to_generic(__shfl_sync(kAllLanes, uint32_t(__cvta_generic_to_shared(bytes)), 0)));
}

// The elements that share a register.
template <class T>
using Word = std::conditional_t<sizeof(T) == 4, float,
                                std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>>;

template <class T>
ENCFUSE_DEVICE uint32_t pack(float low, float high) {
  Word<T> pair;
  if constexpr (std::is_same_v<T, f16>) {
    pair = __floats2half2_rn(low, high);
  } else {
    pair = __floats2bfloat162_rn(low, high);
  }
  return reinterpret_cast<uint32_t&>(pair);
}

template <class T>
ENCFUSE_DEVICE float2 unpack(uint32_t bits) {
  if constexpr (std::is_same_v<T, f16>) {
    return __half22float2(reinterpret_cast<__half2&>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  }
}

// Neighbouring elements: the unit of every global access that can be aligned.
template <class T, int kSize = 8>
struct Vector {
  static constexpr int kWords = kSize * sizeof(T) / 4;
  uint32_t words[kWords];

  static ENCFUSE_DEVICE Vector load(const void* address) {
    Vector vector;
    if constexpr (kWords == 1) vector.words[0] = *static_cast<const uint32_t*>(address);
    if constexpr (kWords == 2) {
      const uint2 both = *static_cast<const uint2*>(address);
      vector.words[0] = both.x, vector.words[1] = both.y;
    }
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      const uint4 part = static_cast<const uint4*>(address)[i];
      vector.words[4 * i] = part.x, vector.words[4 * i + 1] = part.y;
      vector.words[4 * i + 2] = part.z, vector.words[4 * i + 3] = part.w;
    }
    return vector;
  }

  // From an optional tensor.
  static ENCFUSE_DEVICE Vector load_or(const void* tensor, int64_t at, float absent) {
    return tensor ? load(static_cast<const T*>(tensor) + at) : of([&](int) { return absent; });
  }

  ENCFUSE_DEVICE void store_shared(void* address) const {
    if constexpr (kWords == 1) *static_cast<uint32_t*>(address) = words[0];
    if constexpr (kWords == 2) *static_cast<uint2*>(address) = {words[0], words[1]};
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      static_cast<uint4*>(address)[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
  }

  // To global memory.
  ENCFUSE_DEVICE void store(void* address) const {
    if constexpr (kWords < 4) store_shared(address);
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      // Written as a uint4, the store is sometimes split into four.
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(static_cast<uint4*>(address) + i),
                   "r"(words[4 * i]), "r"(words[4 * i + 1]), "r"(words[4 * i + 2]), "r"(words[4 * i + 3]));
    }
  }

  // Rounds `element(0)`, `element(1)` and so on.
  template <class Element>
  static ENCFUSE_DEVICE Vector of(Element element) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        vector.words[i] = __float_as_uint(element(i));
      } else {
        vector.words[i] = pack<T>(element(2 * i), element(2 * i + 1));
      }
    }
    return vector;
  }

  ENCFUSE_DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }

  template <class To>
  ENCFUSE_DEVICE Vector<To, kSize> to() const {
    return Vector<To, kSize>::of([&](int i) { return (*this)[i]; });
  }

  ENCFUSE_DEVICE float sum() const {
    static_assert(kSize == 8);
    const Vector& x = *this;
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
  }

  ENCFUSE_DEVICE float squares_about(float mean) const {
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kSize; ++i) squares = fmaf((*this)[i] - mean, (*this)[i] - mean, squares);
    return squares;
  }

  template <class To = T, class Weights>
  ENCFUSE_DEVICE Vector<To, kSize> normalised(float mean, float scale, const Weights& weight,
                                              const Weights& bias) const {
    return Vector<To, kSize>::of(
        [&](int i) { return fmaf(((*this)[i] - mean) * scale, weight[i], bias[i]); });
  }

  ENCFUSE_DEVICE Vector operator+(const Vector& other) const {
    return of_words([&](int i) { return word(i) + other.word(i); });
  }

  ENCFUSE_DEVICE Vector operator*(const Vector& other) const {
    return of_words([&](int i) { return word(i) * other.word(i); });
  }

  // A 16-bit factor would err alike in every element, so it comes in two parts.
  ENCFUSE_DEVICE Vector times(float factor) const {
    const Vector high = of([&](int) { return factor; });
    if constexpr (sizeof(T) == 4) return *this * high;
    return times_plus(high, *this * of([&](int) { return factor - high[0]; }));
  }

  // Rounds once.
  ENCFUSE_DEVICE Vector times_plus(const Vector& factor, const Vector& addend) const {
    return of_words([&](int i) {
      if constexpr (sizeof(T) == 4) {
        return fmaf(word(i), factor.word(i), addend.word(i));
      } else {
        return __hfma2(word(i), factor.word(i), addend.word(i));
      }
    });
  }

  ENCFUSE_DEVICE Word<T> word(int i) const { return reinterpret_cast<const Word<T>&>(words[i]); }

  template <class Source>
  static ENCFUSE_DEVICE Vector of_words(Source source) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const Word<T> word = source(i);
      vector.words[i] = reinterpret_cast<const uint32_t&>(word);
    }
    return vector;
  }
};

// As many elements as one instruction moves.
template <class T>
constexpr int kPacketSize = 16 / sizeof(T);
template <class T>
using Packet = Vector<T, kPacketSize<T>>;

struct Unchanged {
  template <class Value>
  ENCFUSE_DEVICE Value operator()(const Value& value) const {
    return value;
  }
};

struct RowNorm {
  const void* weight;  // may be null
  const void* bias;    // may be null
  float epsilon;
};

// Reductions over groups of `kLanes` neighbouring lanes; every lane of a group gets the result.
template <int kLanes, class Combine>
ENCFUSE_DEVICE float reduce_lanes(float value, Combine combine) {
#pragma unroll
  for (int offset = kLanes / 2; offset > 0; offset /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, offset));
  return value;
}

template <int kLanes>
ENCFUSE_DEVICE float lanes_sum(float value) {
  return reduce_lanes<kLanes>(value, [](float a, float b) { return a + b; });
}

template <int kLanes>
ENCFUSE_DEVICE float lanes_max(float value) {
  return reduce_lanes<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace encfuse
