// The exponential, and the activation functions that are made from it.
#pragma once

#include <cstdint>

#include "vectors.h"

namespace t5serve {

// Adding this to a small float rounds it to an integer, which then stands in the sum's lowest bits.
constexpr float kRounder = 0x1.8p23F;

constexpr float kLog2E = 1.44269504F;

// 2^x for x <= 0, within 2e-7 of its value. Below 2^-80 it is 0, which keeps slow subnormal numbers away.
INLINE Floats exp2_negative(Floats x) {
    // 2^x = 2^n * 2^r, where n is an integer and |r| <= 1/2. A float's exponent field holds n + 127.
    const Floats rounded = x + (kRounder + 127);
    const Floats r = x - (rounded - (kRounder + 127));
    const auto two_to_n = Floats(Bits(rounded) << 23);

    // The best polynomial of degree 5 for 2^r, by Horner's rule.
    Floats two_to_r = r * 0.00132647271F + 0.00967151286F;
    two_to_r = two_to_r * r + 0.0555073375F;
    two_to_r = two_to_r * r + 0.240222421F;
    two_to_r = two_to_r * r + 0.693146978F;
    two_to_r = two_to_r * r + 1.0F;
    return x < -80.0F ? Floats{} : two_to_r * two_to_n;
}

INLINE Floats absolute(Floats x) {
    return Floats(Bits(x) & 0x7FFFFFFF);
}

INLINE Floats sigmoid(Floats x) {
    const Floats small = exp2_negative(-kLog2E * absolute(x));
    return (x < 0.0F ? small : broadcast(1)) / (1.0F + small);
}

// The normal distribution's mass below x, within 1e-7: formula 26.2.17 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
    const Floats t = 1.0F / (1.0F + 0.2316419F * absolute(x));
    Floats series = t * 1.330274429F - 1.821255978F;
    series = series * t + 1.781477937F;
    series = series * t - 0.356563782F;
    series = series * t + 0.319381530F;
    const Floats tail = series * t * 0.398942280F * exp2_negative(-0.5F * kLog2E * x * x);
    return x < 0.0F ? tail : 1.0F - tail;
}

// The graph holds these numbers.
enum class Activation : std::uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu };

INLINE Floats activate(Activation activation, Floats x) {
    switch (activation) {
        case Activation::kRelu:
            return at_least(x, Floats{});
        case Activation::kGelu:
            return x * normal_cdf(x);
        case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
            return x * sigmoid(1.59576912F * (x + 0.044715F * x * x * x));
        case Activation::kSilu:
            return x * sigmoid(x);
        default:
            return x;
    }
}

}  // namespace t5serve
