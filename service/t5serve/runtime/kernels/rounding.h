// Round a layer's inputs to 8 bits.
//
// A transformer's activations have outliers, which would leave all other numbers only a few levels. So each input is
// first multiplied by its channel's smoothing factor, and each run of 128 is rotated. The exporter has done the
// opposite to the weights, so the product stays the same. Its graph/int8.py explains this, and has the definition.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "activations.h"
#include "integers.h"

namespace t5serve {

constexpr Index kRotationDepth = 128;
constexpr Index kScaleDepth = 256;  // so many inputs of a row share a scale, and so do a column's weights
constexpr Index kScaleVectors = kScaleDepth / kLanes;

struct Rounded {
    alignas(kCacheLine) Level levels[kScaleDepth];
    float scale;
    std::int32_t first_sum;  // makes up for kWeightOffset
};

constexpr auto kEachLane = std::make_index_sequence<kLanes>{};

// Lanes that are `Distance` apart become their sum and their difference.
template <std::size_t Distance, std::size_t... Lane>
INLINE Floats butterfly(Floats x, std::index_sequence<Lane...>) {
    if constexpr (Distance >= kLanes) {
        return x;
    } else {
        constexpr Floats kSigns{(Lane & Distance ? -1.0F : 1.0F)...};
        return x * kSigns + Floats{x[Lane ^ Distance]...};
    }
}

// The fast Walsh-Hadamard transform, not normalized: within each vector, and then between vectors.
INLINE void rotate(Floats* x) {
    constexpr Index kVectors = kRotationDepth / kLanes;
    UNROLL_ALL for (Index v = 0; v < kVectors; v++) {
        x[v] = butterfly<2>(butterfly<1>(x[v], kEachLane), kEachLane);
        x[v] = butterfly<8>(butterfly<4>(x[v], kEachLane), kEachLane);
    }
    UNROLL_ALL for (Index distance = 1; distance < kVectors; distance *= 2) {
        UNROLL_ALL for (Index v = 0; v < kVectors; v++) {
            if (v & distance) continue;
            const Floats difference = x[v] - x[v + distance];
            x[v] += x[v + distance];
            x[v + distance] = difference;
        }
    }
}

INLINE float largest_magnitude(const Floats (&x)[kScaleVectors]) {
    // As integers, magnitudes keep their order, and a NaN is the largest of all.
    Integers peaks{};
    for (const Floats vector : x) {
        const auto magnitudes = Integers(absolute(vector));
        peaks = peaks < magnitudes ? magnitudes : peaks;
    }
    std::int32_t peak = 0;
    for (Index lane = 0; lane < kLanes; lane++) peak = std::max(peak, static_cast<std::int32_t>(peaks[lane]));
    return load<float>(&peak);
}

// Smooths and rotates kScaleDepth inputs, and returns the size of one level.
INLINE float transform(const float* inputs, const float* smoothing, Floats (&x)[kScaleVectors]) {
    for (Index first = 0; first < kScaleVectors; first += kRotationDepth / kLanes) {
        UNROLL_ALL for (Index v = first; v < first + kRotationDepth / kLanes; v++) {
            x[v] = load(inputs + v * kLanes) * load(smoothing + v * kLanes);
        }
        rotate(x + first);
    }
    return largest_magnitude(x) / 127 + 1e-30F;
}

INLINE Integers to_levels(Floats x, float inverse_scale) {
    // The bound keeps the product apart from the sum, which only some CPUs could fuse.
    const Floats scaled = at_least(x * inverse_scale, broadcast(-127));
    return Integers(Bits(scaled + kRounder) - Bits(broadcast(kRounder)));
}

// Rounds kScaleDepth inputs. Every build takes the same steps in the same order, and so gives the same levels.
inline void round_inputs(const float* inputs, const float* smoothing, Rounded& rounded) {
    Floats x[kScaleVectors];
    rounded.scale = transform(inputs, smoothing, x);
    const float inverse = 1 / rounded.scale;
    Bits sums{};
    for (Index v = 0; v < kScaleVectors; v++) {
        const Integers levels = to_levels(x[v], inverse);
        store_levels(rounded.levels + v * kLanes, levels, kEachLane);
        sums += Bits(levels);
    }
    std::uint32_t sum = 0;  // unsigned, since a NaN's level may be anything
    for (Index lane = 0; lane < kLanes; lane++) sum += sums[lane];
    rounded.first_sum = static_cast<std::int32_t>(-kWeightOffset * sum);
}

// At the end of a row, the missing inputs are zeros.
inline void round_up_to(const float* inputs, const float* smoothing, Index count, Rounded& rounded) {
    if (count >= kScaleDepth) return round_inputs(inputs, smoothing, rounded);
    float padded[kScaleDepth]{};
    std::copy_n(inputs, count, padded);
    round_inputs(padded, smoothing, rounded);
}

// Each of kScaleDepth inputs becomes its difference from what its level stands for.
inline void replace_by_rounding_error(float* inputs, const float* smoothing) {
    Floats x[kScaleVectors];
    const float scale = transform(inputs, smoothing, x);
    for (Floats& vector : x) vector -= __builtin_convertvector(to_levels(vector, 1 / scale), Floats) * scale;
    for (Index k = 0; k < kScaleDepth; k += kRotationDepth) rotate(x + k / kLanes);  // twice is 128 times the identity
    for (Index k = 0; k < kScaleDepth; k += kLanes) {
        store(inputs + k, x[k / kLanes] / (load(smoothing + k) * static_cast<float>(kRotationDepth)));
    }
}

}  // namespace t5serve
