// A linear layer, with the steps that follow it:  activation(inputs @ weights + bias) * gate + residual
//
// Weights are stored in panels of 16 output columns, [panels, depth, 16], so that a tile reads them in order.
// They stay in their stored type, and are widened a few thousand at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "activations.h"
#include "threads.h"
#include "tile.h"

namespace t5serve {

constexpr Index kPanelWidth = 16;
constexpr Index kColumnMultiple = 64;  // panels are padded to the widest tile of any instruction set
constexpr Index kMaxScaleDepth = 256;  // a longer sum of int8 weights times 16-bit inputs could overflow

// One thread computes a block of the output at a time. These sizes keep its inputs and sums in the L2 cache,
// and one slice of a panel in L1.
constexpr Index kBlockRows = 96;
constexpr Index kBlockColumns = 512;
constexpr Index kSliceDepth = 8192 / kTileColumns;

template <class Weight>
struct Linear {
    Index num_rows;
    Index depth;
    Index num_columns;
    const float* inputs;  // [rows, depth]
    const Weight* panels;
    const float* scales;    // [panels, depth / scale_depth, 16], for int8
    Index scale_depth;      // so many int8 weights of a column share a scale
    const float* bias;      // [columns], or null
    const float* gate;      // [rows, columns], or null
    const float* residual;  // [rows, columns], or null
    Activation activation;
    float* outputs;  // [rows, columns]
};

struct Block {
    Index first_row;
    Index num_rows;
    Index first_column;
    Index num_columns;
};

// By tile of columns, row and vector.
using BlockSums = Floats[kBlockColumns / kTileColumns][kBlockRows][kTileVectors];

// Where vector v of a tile lies, in an array that has `panel_size` entries for a panel and `step` for a column.
INLINE Index vector_offset(Index v, Index panel_size, Index step = 1) {
    return v * kLanes / kPanelWidth * panel_size + v * kLanes % kPanelWidth * step;
}

// Multiplies a block's rows by one slice of weights. Meanwhile it fetches the next slice, a share with each tile.
template <class Weight, class Start, class Left, class Finish>
INLINE void multiply_slice(const Weight* slice, const Weight* next_slice, Index panel_size, Index num_rows, Index depth,
                           Start start, Left left, Finish finish) {
    constexpr Index kStep = kDepthsPerStep<Weight>;
    constexpr Index kRowSize = kPanelWidth * kStep;
    const auto stored = [&](Index k, Index v) { return slice + vector_offset(v, panel_size, kStep) + k * kRowSize; };
    const auto prefetch = [&](Index k) {
        UNROLL for (Index panel = 0; panel < kTileColumns / kPanelWidth; panel++) {
            __builtin_prefetch(next_slice + panel * panel_size + k * kRowSize, 0, 2);
        }
    };

    // The first tile widens the weights as it goes, and keeps them for the others.
    decltype(widen(slice)) widened[kSliceDepth][kTileVectors];
    const Index num_tiles = divide_up(num_rows, kTileRows);
    const Index height = divide_up(num_rows, num_tiles);  // a tile of few rows would wait for its own sums
    const Index share = divide_up(depth, num_tiles);
    const auto widen_and_keep = [&](Index k, Index v) {
        if (v == 0 && num_tiles == 1) prefetch(k);
        widened[k][v] = widen(stored(k, v));
        return widened[k][v];
    };
    multiply(0, height, depth, start, left, widen_and_keep, finish);

    const auto kept = [&](Index k, Index v) { return widened[k][v]; };
    Index num_fetched = 0;
    for (Index tile = 1; tile < num_tiles; tile++) {
        const Index due = std::min(depth, (tile + 1) * share);
        for (; num_fetched < due; num_fetched += kCacheLine / (kRowSize * sizeof(Weight))) prefetch(num_fetched);
        multiply(tile * height, std::min(num_rows, (tile + 1) * height), depth, start, left, kept, finish);
    }
}

// The slice after this one: the same depths of the next tile of columns, or else the first tile's next depths.
INLINE Index next_offset(const Block& block, Index tile, Index panel_size, Index slice_size, bool is_last_depth) {
    constexpr Index kPanelsPerTile = kTileColumns / kPanelWidth;
    if ((tile + 1) * kTileColumns < block.num_columns) return kPanelsPerTile * panel_size;
    return is_last_depth ? 0 : slice_size - tile * kPanelsPerTile * panel_size;
}

template <class Weight>
void accumulate(const Linear<Weight>& layer, const Block& block, BlockSums& sums) {
    constexpr Index kStep = kDepthsPerStep<Weight>;
    const Index panel_size = layer.depth * kPanelWidth;
    // Rows that lie a power of two apart would compete for the same few places in the cache. So they are copied.
    alignas(kCacheLine) float inputs[kBlockRows][kSliceDepth + 16];

    for (Index first_k = 0; first_k < layer.depth; first_k += kSliceDepth * kStep) {
        const Index depth = std::min(kSliceDepth * kStep, layer.depth - first_k);
        const bool is_last_depth = first_k + depth == layer.depth;
        for (Index row = 0; row < block.num_rows; row++) {
            const float* from = layer.inputs + (block.first_row + row) * layer.depth + first_k;
            for (Index k = 0; k < depth; k += kLanes) {
                store(&inputs[row][k / kStep], inputs_for(layer.panels, load_up_to(from + k, depth - k)));
            }
        }
        for (Index tile = 0; tile * kTileColumns < block.num_columns; tile++) {
            const Index panel = (block.first_column + tile * kTileColumns) / kPanelWidth;
            const Weight* slice = layer.panels + panel * panel_size + first_k * kPanelWidth;
            const Weight* next = slice + next_offset(block, tile, panel_size, depth * kPanelWidth, is_last_depth);
            const auto start = [](Index, Index) { return Floats{}; };
            const auto input = [&](Index row, Index k) { return inputs[row][k]; };
            const auto finish = [&](Index row, Index v, Floats sum) { sums[tile][row][v] += sum; };
            multiply_slice(slice, next, panel_size, block.num_rows, depth / kStep, start, input, finish);
        }
    }
}

// Rounds `count` inputs to 16-bit integers, and returns their scale. So int8 loses only what the weights do.
INLINE float quantize(const float* inputs, Index count, std::int16_t* levels) {
    // As integers, magnitudes keep their order, and a NaN is the largest of all.
    Integers peaks{};
    for (Index k = 0; k < count; k += kLanes) {
        const auto magnitudes = Integers(absolute(load_up_to(inputs + k, count - k)));
        peaks = peaks < magnitudes ? magnitudes : peaks;
    }
    std::int32_t peak = 0;
    for (Index lane = 0; lane < kLanes; lane++) peak = std::max(peak, static_cast<std::int32_t>(peaks[lane]));
    const float scale = load<float>(&peak) / 32767 + 1e-30F;

    const float inverse = 1 / scale;
    for (Index k = 0; k < count; k += kLanes) {
        const Floats rounded = load_up_to(inputs + k, count - k) * inverse + kRounder;
        store(levels + k, __builtin_convertvector(Bits(rounded), HalfBits));
    }
    return scale;
}

// int8 panels are [panels, depth / 2, 16, 2], with the depth padded to a multiple of scale_depth.
inline void accumulate(const Linear<std::int8_t>& layer, const Block& block, BlockSums& sums) {
    const Index num_scales = divide_up(layer.depth, layer.scale_depth);
    const Index panel_size = num_scales * layer.scale_depth * kPanelWidth;
    alignas(kCacheLine) std::int16_t levels[kBlockRows][kMaxScaleDepth];
    float input_scales[kBlockRows];

    for (Index part = 0; part < num_scales; part++) {
        const Index first_k = part * layer.scale_depth;
        const Index depth = std::min(layer.scale_depth, layer.depth - first_k);
        const bool is_last_depth = part + 1 == num_scales;
        for (Index row = 0; row < block.num_rows; row++) {
            const float* from = layer.inputs + (block.first_row + row) * layer.depth + first_k;
            input_scales[row] = quantize(from, depth, levels[row]);
        }
        for (Index tile = 0; tile * kTileColumns < block.num_columns; tile++) {
            const Index panel = (block.first_column + tile * kTileColumns) / kPanelWidth;
            const std::int8_t* slice = layer.panels + panel * panel_size + first_k * kPanelWidth;
            const std::int8_t* next = slice + next_offset(block, tile, panel_size, depth * kPanelWidth, is_last_depth);
            const float* scales = layer.scales + (panel * num_scales + part) * kPanelWidth;
            const auto start = [](Index, Index) { return Integers{}; };
            const auto input = [&](Index row, Index pair) { return load<std::int32_t>(&levels[row][2 * pair]); };
            const auto finish = [&](Index row, Index v, Integers sum) {
                const Floats scale = load(scales + vector_offset(v, num_scales * kPanelWidth)) * input_scales[row];
                sums[tile][row][v] += __builtin_convertvector(sum, Floats) * scale;
            };
            multiply_slice(slice, next, panel_size, block.num_rows, divide_up(depth, 2), start, input, finish);
        }
    }
}

template <class Weight>
void compute_block(const Linear<Weight> layer, const Block block) {
    BlockSums sums;
    for (Index tile = 0; tile * kTileColumns < block.num_columns; tile++) {
        std::memset(sums[tile], 0, block.num_rows * sizeof sums[tile][0]);
    }
    accumulate(layer, block, sums);

    for (Index row = 0; row < block.num_rows; row++) {
        const Index row_start = (block.first_row + row) * layer.num_columns + block.first_column;
        for (Index column = 0; column < block.num_columns; column += kLanes) {
            const Index count = block.num_columns - column;
            Floats result = sums[column / kTileColumns][row][column % kTileColumns / kLanes];
            if (layer.bias) result += load_up_to(layer.bias + block.first_column + column, count);
            result = activate(layer.activation, result);
            if (layer.gate) result *= load_up_to(layer.gate + row_start + column, count);
            if (layer.residual) result += load_up_to(layer.residual + row_start + column, count);
            store_up_to(layer.outputs + row_start + column, result, count);
        }
    }
}

template <class Weight>
void run(const Linear<Weight>& layer, const Threads& threads) {
    if (layer.num_rows == 0) return;
    // Blocks are of about equal height, and narrow enough that every thread gets several.
    const Index num_row_blocks = divide_up(layer.num_rows, kBlockRows);
    const Index height = divide_up(layer.num_rows, num_row_blocks * kTileRows) * kTileRows;
    Index width = kBlockColumns;
    while (width > kColumnMultiple && num_row_blocks * layer.num_columns < 2 * width * threads.count()) width /= 2;
    const Index num_column_blocks = divide_up(layer.num_columns, width);

    threads.for_each(divide_up(layer.num_rows, height) * num_column_blocks, [&](Index index) {
        const Index row = index / num_column_blocks * height;
        const Index column = index % num_column_blocks * width;
        const Index num_rows = std::min(height, layer.num_rows - row);
        compute_block(layer, {row, num_rows, column, std::min(width, layer.num_columns - column)});
    });
}

}  // namespace t5serve
