// The exponential, and the activation functions that are made from it.
#pragma once

#include <cstdint>

#include "vectors.h"

namespace t5serve {

// Adding this to a small float rounds it to an integer, which then stands in the sum's lowest bits.
constexpr float kRounder = 0x1.8p23F;

// e^x for x <= 0, to float's precision. Below e^-60 it is 0, which keeps slow subnormal numbers away.
INLINE Floats exp_negative(Floats x) {
    // e^x = 2^n * e^r, where n is an integer and |r| <= ln(2) / 2.
    const Floats rounded = x * 1.44269504F + kRounder;
    const Floats n = rounded - kRounder;
    const Floats r = x - n * 0.693359375F + n * 2.12194440e-4F;
    const auto two_to_n = Floats((Bits(rounded) + 127) << 23);

    // A polynomial for e^r, by Horner's rule.
    Floats e_to_r = r * 1.37805939e-3F + 8.37312452e-3F;
    e_to_r = e_to_r * r + 4.16695364e-2F;
    e_to_r = e_to_r * r + 1.66664720e-1F;
    e_to_r = e_to_r * r + 4.99999851e-1F;
    e_to_r = e_to_r * r + 1.0F;
    e_to_r = e_to_r * r + 1.0F;
    return x < -60.0F ? Floats{} : e_to_r * two_to_n;
}

INLINE Floats absolute(Floats x) {
    return Floats(Bits(x) & 0x7FFFFFFF);
}

INLINE Floats sigmoid(Floats x) {
    const Floats small = exp_negative(-absolute(x));
    return (x < 0.0F ? small : broadcast(1)) / (1.0F + small);
}

// The normal distribution's mass below x, within 1e-7: formula 26.2.17 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
    const Floats t = 1.0F / (1.0F + 0.2316419F * absolute(x));
    Floats series = t * 1.330274429F - 1.821255978F;
    series = series * t + 1.781477937F;
    series = series * t - 0.356563782F;
    series = series * t + 0.319381530F;
    const Floats tail = series * t * 0.398942280F * exp_negative(-0.5F * x * x);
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
