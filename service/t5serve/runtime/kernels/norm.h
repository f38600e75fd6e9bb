// LayerNorm, and T5's RMSNorm, which is the same with no mean and no bias.
#pragma once

#include <algorithm>
#include <cmath>

#include "threads.h"
#include "tile.h"

namespace t5serve {

struct Norm {
    Index num_rows;
    Index width;
    const float* inputs;  // [rows, width]
    const float* weight;  // [width]
    const float* bias;    // [width], or null for RMSNorm
    float epsilon;
    float* outputs;
};

inline void normalize_row(const Norm norm, const float* input, float* output) {
    const Index width = norm.width;
    if (norm.bias) {
        Floats sums{};
        for (Index i = 0; i < width; i += kLanes) sums += load_up_to(input + i, width - i);
        const float mean = sum_lanes(sums) / static_cast<float>(width);
        for (Index i = 0; i < width; i++) output[i] = input[i] - mean;
        input = output;
    }

    Floats squares{};
    for (Index i = 0; i < width; i += kLanes) {
        const Floats x = load_up_to(input + i, width - i);
        squares += x * x;
    }
    const float factor = 1 / std::sqrt(sum_lanes(squares) / static_cast<float>(width) + norm.epsilon);

    for (Index i = 0; i < width; i += kLanes) {
        Floats result = load_up_to(input + i, width - i) * factor * load_up_to(norm.weight + i, width - i);
        if (norm.bias) result += load_up_to(norm.bias + i, width - i);
        store_up_to(output + i, result, width - i);
    }
}

inline void run(const Norm& norm, const Threads& threads) {
    constexpr Index kRowsPerTask = 64;
    threads.for_each(divide_up(norm.num_rows, kRowsPerTask), [&](Index task) {
        const Index end = std::min(norm.num_rows, (task + 1) * kRowsPerTask);
        for (Index row = task * kRowsPerTask; row < end; row++) {
            normalize_row(norm, norm.inputs + row * norm.width, norm.outputs + row * norm.width);
        }
    });
}

}  // namespace t5serve
