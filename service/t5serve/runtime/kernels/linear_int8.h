// A linear layer in int8. Its inputs are rounded once, and then multiplied as integers, 256 depths at a time.
//
// Panels are [panels, parts, 64, 16, 4]: a column's weights at four neighbouring depths lie side by side.
#pragma once

#include <algorithm>
#include <cstdint>

#include "linear.h"
#include "rounding.h"
#include "scratch.h"

namespace t5serve {

constexpr Index kRoundedRowsPerTask = 32;

struct Int8Linear : Linear<std::int8_t> {
    const Rounded* rounded;  // [parts, rows]
};

inline void accumulate(const Int8Linear& layer, const Block& block, BlockSums& sums) {
    constexpr Index kStep = kDepthsPerStep<std::int8_t>;
    constexpr Index kSliceSize = kScaleDepth * kPanelWidth;
    const Index num_parts = divide_up(layer.depth, kScaleDepth);
    const Index panel_size = num_parts * kSliceSize;

    for (Index part = 0; part < num_parts; part++) {
        const Rounded* rows = layer.rounded + part * layer.num_rows + block.first_row;
        // The last part may end in a rotation's worth of padding, which is all zeros.
        const Index num_rotations = divide_up(std::min(kScaleDepth, layer.depth - part * kScaleDepth), kRotationDepth);
        const Index num_steps = num_rotations * kRotationDepth / kStep;
        for (Index tile = 0; tile * kTileColumns < block.num_columns; tile++) {
            const Index panel = (block.first_column + tile * kTileColumns) / kPanelWidth;
            const std::int8_t* slice = layer.panels + panel * panel_size + part * kSliceSize;
            const std::int8_t* next = slice + next_offset(block, tile, panel_size, kSliceSize, part + 1 == num_parts);
            const float* scales = layer.scales + (panel * num_parts + part) * kPanelWidth;

            const auto start = [&](Index row, Index) { return Integers{} + rows[row].first_sum; };
            const auto input = [&](Index row, Index k) { return load<std::int32_t>(rows[row].levels + k * kStep); };
            const auto weights = [&](Index k, Index v) {
                const Index first_of_four = k * kStep & ~3;
                return widen(slice + vector_offset(v, panel_size, 4) + first_of_four * kPanelWidth, k);
            };
            const auto finish = [&](Index row, Index v, Integers sum) {
                const Floats scale = load(scales + vector_offset(v, num_parts * kPanelWidth)) * rows[row].scale;
                sums[row][tile * kTileVectors + v] += __builtin_convertvector(sum, Floats) * scale;
            };
            multiply_slice(next, panel_size, block.num_rows, num_steps, start, input, weights, finish);
        }
    }
}

inline void run(const Linear<std::int8_t>& layer, const Threads& threads) {
    const Index num_parts = divide_up(layer.depth, kScaleDepth);
    thread_local Scratch<Rounded> room;
    Rounded* const rounded = room.reserve(num_parts * layer.num_rows);
    threads.for_each(divide_up(layer.num_rows, kRoundedRowsPerTask), [&](Index task) {
        const Index end = std::min(layer.num_rows, (task + 1) * kRoundedRowsPerTask);
        for (Index row = task * kRoundedRowsPerTask; row < end; row++) {
            for (Index part = 0; part < num_parts; part++) {
                const Index first_k = part * kScaleDepth;
                const float* inputs = layer.inputs + row * layer.depth + first_k;
                round_up_to(inputs, layer.smoothing + first_k, layer.depth - first_k,
                            rounded[part * layer.num_rows + row]);
            }
        }
    });
    multiply_blocks(Int8Linear{layer, rounded}, threads);
    room.release_if_large();
}

// What rounding takes from one row of inputs.
inline void find_rounding_error(const Linear<std::int8_t>& layer, const float* inputs, float* errors) {
    for (Index k = 0; k < layer.depth; k += kScaleDepth) {
        const Index count = std::min(kScaleDepth, layer.depth - k);
        float part[kScaleDepth]{};
        std::copy_n(inputs + k, count, part);
        replace_by_rounding_error(part, layer.smoothing + k);
        std::copy_n(part, count, errors + k);
    }
}

}  // namespace t5serve
