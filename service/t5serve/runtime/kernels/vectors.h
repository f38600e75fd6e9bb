// Vectors as wide as the instruction set that this build is for. All that differs between CPUs is here and in
// integers.h.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE inline __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 8")
#define UNROLL_ALL _Pragma("GCC unroll 32")

namespace t5serve {

using Index = std::int64_t;

constexpr Index kCacheLine = 64;  // bytes

// A tile of sums, kTileRows by kTileVectors, fills most of the CPU's vector registers.
#if defined(__AVX512F__)
constexpr Index kLanes = 16;
constexpr Index kTileVectors = 4;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
constexpr Index kTileVectors = 2;
#else
constexpr Index kLanes = 4;
constexpr Index kTileVectors = 4;
#endif
constexpr Index kTileRows = 6;
constexpr Index kTileColumns = kLanes * kTileVectors;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Integers = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = std::uint16_t __attribute__((vector_size(2 * kLanes)));

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

template <class Vector = Floats>
INLINE Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
    std::memcpy(to, &vector, sizeof vector);
}

// At the end of a row, fewer than kLanes numbers may be left. The other lanes are zero.
INLINE Floats load_up_to(const float* from, Index count) {
    if (count >= kLanes) return load(from);
    Floats vector{};
    std::memcpy(&vector, from, count * sizeof(float));
    return vector;
}

INLINE void store_up_to(float* to, Floats vector, Index count) {
    if (count >= kLanes) return store(to, vector);
    const Floats last = vector;
    std::memcpy(to, &last, count * sizeof(float));
}

INLINE Floats broadcast(float number) {
    return number - Floats{};
}

// A NaN in `vector` stays, so that a failure is never hidden.
INLINE Floats at_least(Floats vector, Floats floor) {
    return vector < floor ? floor : vector;
}

INLINE float sum_lanes(Floats vector) {
    using Four = float __attribute__((vector_size(16)));
    Four quarters[kLanes / 4];
    store(quarters, vector);
    Four sum = quarters[0];
    UNROLL for (Index index = 1; index < kLanes / 4; index++) sum += quarters[index];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// widen() reads one vector of stored weights, in the type that is computed with.
INLINE Floats widen(const float* weights) {
    return load(weights);
}

// A bfloat16 is the upper half of a float.
INLINE Floats widen(const BFloat16* weights) {
#if defined(__AVX512F__)
    const auto bits = Bits(_mm512_cvtepu16_epi32(load<__m256i>(weights)));
#elif defined(__AVX2__)
    const auto bits = Bits(_mm256_cvtepu16_epi32(load<__m128i>(weights)));
#else
    const Bits bits = __builtin_convertvector(load<HalfBits>(weights), Bits);
#endif
    return Floats(bits << 16);
}

INLINE Floats widen(const Float16* weights) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load<__m256i>(weights));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(weights));
#else
    // Move the exponent and the fraction into place, and then make up for the exponent's other bias.
    const Bits bits = __builtin_convertvector(load<HalfBits>(weights), Bits);
    const Floats magnitude = Floats((bits & 0x7FFF) << 13) * 0x1p112F;
    return Floats(Bits(magnitude) | (bits & 0x8000) << 16);
#endif
}

// multiply_add() is a tile's one step: sum + input * weights.
INLINE Floats multiply_add(Floats sum, float input, Floats weights) {
    return sum + input * weights;
}

// A step of a tile takes one depth of floats, or several depths of a type whose instruction multiplies them at once.
template <class Weight>
constexpr Index kDepthsPerStep = 1;

// The inputs, as the instruction for these weights takes them.
template <class Weight>
INLINE Floats inputs_for(const Weight*, Floats inputs) {
    return inputs;
}

#ifdef __AVX512BF16__
// bfloat16 weights for the CPU's own bfloat16 instruction. It is twice as fast, but rounds the inputs too.
enum class PairedBFloat16 : std::uint16_t {};

template <>
constexpr Index kDepthsPerStep<PairedBFloat16> = 2;

INLINE __m256bh inputs_for(const PairedBFloat16*, Floats inputs) {
    return _mm512_cvtneps_pbh(inputs);
}

// Puts a column's weights at two neighbouring depths into one lane.
INLINE __m512bh widen(const PairedBFloat16* weights) {
    const auto first = Bits(_mm512_cvtepu16_epi32(load<__m256i>(weights)));
    const auto second = Bits(_mm512_cvtepu16_epi32(load<__m256i>(weights + kLanes)));
    return __m512bh(first | second << 16);
}

// The bits of `input` are two bfloat16 numbers.
INLINE Floats multiply_add(Floats sum, float input, __m512bh weights) {
    return _mm512_dpbf16_ps(sum, __m512bh(_mm512_set1_ps(input)), weights);
}
#endif

}  // namespace t5serve
