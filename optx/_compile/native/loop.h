// What the generated loops are made of. Each function has the meaning of XLA's operation, for NaN
// and signed zeros too, and has no branch, so that the compiler can vectorise it.
//
// This includes no large header, since it is compiled again with every loop.

#include <stdint.h>

// One piece of one leaf.
struct Chunk {
  void* const* inputs;
  void* const* outputs;  // an output may be the very buffer of an input
  const double* constants;
  const int64_t* shape;
  int64_t begin, end;
  double* sums;  // three, for a norm
};

#define OPTX_INLINE static inline __attribute__((always_inline))

template <class To, class From>
OPTX_INLINE To bit_cast(From x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}

// A bfloat16 is the upper half of a float, and in a loop it is held as one.
OPTX_INLINE float from_bfloat16(uint16_t x) { return bit_cast<float>(uint32_t(x) << 16); }
OPTX_INLINE uint16_t to_bfloat16(float x) { return bit_cast<uint32_t>(x) >> 16; }

// Rounds to `kept` bits of mantissa, with ties to even.
template <int kept>
OPTX_INLINE float round_mantissa(float x) {
  constexpr uint32_t unit = 1u << (23 - kept);
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t rounded = bits + (unit / 2 - 1) + ((bits & unit) != 0);
  return bit_cast<float>((x != x ? bits | 0x400000u : rounded) & -unit);
}

OPTX_INLINE uint32_t bits_of(float x) { return bit_cast<uint32_t>(x); }
OPTX_INLINE uint64_t bits_of(double x) { return bit_cast<uint64_t>(x); }

// `condition ? a : b` for a condition that all elements share, which GCC would not vectorise.
template <class T>
OPTX_INLINE T choose(bool condition, T a, T b) {
  const auto mask = -decltype(bits_of(a))(condition);
  return bit_cast<T>((bits_of(a) & mask) | (bits_of(b) & ~mask));
}

// For a `limit` that is neither NaN nor zero. These are one instruction each.
template <class T>
OPTX_INLINE T at_least(T x, T limit) { return limit > x ? limit : x; }
template <class T>
OPTX_INLINE T at_most(T x, T limit) { return limit < x ? limit : x; }

// These keep a NaN on either side, and order -0 below +0.
template <class T>
OPTX_INLINE T maximum(T a, T b) {
  return a == b ? bit_cast<T>(bits_of(a) & bits_of(b)) : a != a ? a : at_least(b, a);
}
template <class T>
OPTX_INLINE T minimum(T a, T b) {
  return a == b ? bit_cast<T>(bits_of(a) | bits_of(b)) : a != a ? a : at_most(b, a);
}

template <class T>
OPTX_INLINE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }

// XLA takes a subnormal number for zero, where the C library would read its bits.
template <class T>
OPTX_INLINE T flushed(T x) { return x == 0 ? bit_cast<T>(bits_of(x) & bits_of(T(-0.0))) : x; }

// The position along `axis` of the element at `index`.
OPTX_INLINE int64_t coordinate(const int64_t* shape, int rank, int axis, int64_t index) {
  for (int later = axis + 1; later < rank; ++later) index /= shape[later];
  return index % shape[axis];
}

// Adds up `term(i)` in a fixed order, and in enough lanes to hide the latency of an addition.
template <class Term>
OPTX_INLINE double sum(int64_t begin, int64_t end, Term term) {
  constexpr int kLanes = 32;
  double lanes[kLanes] = {}, total = 0;
  for (; begin + kLanes <= end; begin += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(begin + lane);
  }
  for (; begin < end; ++begin) total += term(begin);
  for (double lane : lanes) total += lane;
  return total;
}

OPTX_INLINE double widen(uint16_t x) { return from_bfloat16(x); }
OPTX_INLINE double widen(double x) { return x; }
OPTX_INLINE double widen(float x) { return x; }

// The sums of the squares of x, of x*far and of x/far, of which one is in range.
template <class T>
OPTX_INLINE void sum_squares(const Chunk& chunk) {
  const T* x = static_cast<const T*>(chunk.inputs[0]);
  const double far = chunk.constants[0], factors[] = {1, far, 1 / far};
  for (int k = 0; k < 3; ++k) {
    const double factor = factors[k];
    if (k == 0 || sizeof(T) == sizeof(double)) {  // the later passes find the chunk in the cache
      chunk.sums[k] = sum(chunk.begin, chunk.end, [=](int64_t i) {
        const double scaled = widen(x[i]) * factor;
        return scaled * scaled;
      });
    } else {  // a double holds the square of any float
      chunk.sums[k] = chunk.sums[0] * factor * factor;
    }
  }
}
