// A linear layer, with the steps that follow it:  activation(inputs @ weights + bias) * gate + residual
//
// Weights are stored in panels of 16 output columns, [panels, depth, 16], so that a tile reads them in order.
// They stay in their stored type, and are widened a few thousand at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "activations.h"
#include "threads.h"
#include "tile.h"

namespace t5serve {

constexpr Index kPanelWidth = 16;
constexpr Index kColumnMultiple = 64;  // panels are padded to the widest tile of any instruction set

// One thread computes a block of the output at a time. These sizes keep its inputs and sums in the L2 cache,
// and one slice of a panel in L1.
constexpr Index kBlockRows = 96;
constexpr Index kBlockColumns = 512;
constexpr Index kSliceDepth = 8192 / kTileColumns;

// The steps that follow the product, and where their result goes.
struct Epilogue {
    Index num_columns;
    const float* bias;      // [columns], or null
    const float* gate;      // [rows, columns], or null
    const float* residual;  // [rows, columns], or null
    Activation activation;
    float* outputs;  // [rows, columns]
};

template <class Weight>
struct Linear : Epilogue {
    Index num_rows;
    Index depth;
    const float* inputs;  // [rows, depth]
    const Weight* panels;
    const float* scales;        // in int8: [panels, parts, 16]
    const float* smoothing;     // in int8: [parts * 256]
    const Index* read_columns;  // if there are any, no other column is needed
    Index num_read_columns;
};

struct Block {
    Index first_row;
    Index num_rows;
    Index first_column;
    Index num_columns;
};

// By row and vector. A spare tile keeps the rows from competing for the same places in the cache.
using BlockSums = Floats[kBlockRows][kBlockColumns / kLanes + kTileVectors];

// Where vector v of a tile lies, in an array that has `panel_size` entries for a panel and `step` for a column.
INLINE Index vector_offset(Index v, Index panel_size, Index step = 1) {
    return v * kLanes / kPanelWidth * panel_size + v * kLanes % kPanelWidth * step;
}

// Multiplies a block's rows by one slice of weights. Meanwhile it fetches the next slice, a share with each tile.
template <class Weight, class Start, class Left, class Right, class Finish>
INLINE void multiply_slice(const Weight* next_slice, Index panel_size, Index num_rows, Index depth, Start start,
                           Left left, Right right, Finish finish) {
    constexpr Index kRowSize = kPanelWidth * kDepthsPerStep<Weight>;
    const auto prefetch = [&](Index k) {
        UNROLL for (Index panel = 0; panel < kTileColumns / kPanelWidth; panel++) {
            __builtin_prefetch(next_slice + panel * panel_size + k * kRowSize, 0, 2);
        }
    };

    // A lone tile, as in a decoder's step, uses each weight once.
    if (num_rows <= kTileRows) {
        const auto widen_and_fetch = [&](Index k, Index v) {
            if (v == 0) prefetch(k);
            return right(k, v);
        };
        return multiply(0, num_rows, depth, start, left, widen_and_fetch, finish);
    }

    // The first tile widens the weights as it goes, and keeps them for the others.
    decltype(right(0, 0)) widened[kSliceDepth][kTileVectors];
    const Index num_tiles = divide_up(num_rows, kTileRows);
    const Index height = divide_up(num_rows, num_tiles);  // a tile of few rows would wait for its own sums
    const Index share = divide_up(depth, num_tiles);
    const auto widen_and_keep = [&](Index k, Index v) {
        widened[k][v] = right(k, v);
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
            const auto weights = [&](Index k, Index v) {
                return widen(slice + vector_offset(v, panel_size) + k * kStep * kPanelWidth);
            };
            const auto finish = [&](Index row, Index v, Floats sum) { sums[row][tile * kTileVectors + v] += sum; };
            multiply_slice(next, panel_size, block.num_rows, depth / kStep, start, input, weights, finish);
        }
    }
}

// Takes some columns of one row from their sums to their outputs. All rows share this one copy, and so round alike.
NOINLINE void finish_row(const Epilogue layer, Index row, Index first_column, Index num_columns, const Floats* sums) {
    const Index start = row * layer.num_columns + first_column;
    const Index ahead = start + kTileRows * layer.num_columns;  // rows lie too far apart for the CPU to foresee this
    for (Index column = 0; column < num_columns; column += kLanes) {
        const Index count = num_columns - column;
        Floats result = sums[column / kLanes];
        __builtin_prefetch(layer.outputs + ahead + column, 1, 2);
        if (layer.gate) __builtin_prefetch(layer.gate + ahead + column, 0, 2);
        if (layer.residual) __builtin_prefetch(layer.residual + ahead + column, 0, 2);
        if (layer.bias) result += load_up_to(layer.bias + first_column + column, count);
        result = activate(layer.activation, result);
        if (layer.gate) result *= load_up_to(layer.gate + start + column, count);
        if (layer.residual) result += load_up_to(layer.residual + start + column, count);
        store_up_to(layer.outputs + start + column, result, count);
    }
}

template <class Layer>
void compute_block(const Layer layer, const Block block) {
    BlockSums sums;
    for (Index row = 0; row < block.num_rows; row++) {
        std::memset(sums[row], 0, divide_up(block.num_columns, kTileColumns) * kTileColumns * sizeof(float));
    }
    accumulate(layer, block, sums);

    for (Index row = 0; row < block.num_rows; row++) {
        finish_row(layer, block.first_row + row, block.first_column, block.num_columns, sums[row]);
    }
}

// The columns that are left out become -inf, so that a softmax over them gives them no weight.
template <class Layer>
void multiply_read_columns(const Layer& layer) {
    std::fill_n(layer.outputs, layer.num_rows * layer.num_columns, -INFINITY);
    for (Index index = 0; index < layer.num_read_columns; index++) {
        const Index column = layer.read_columns[index] / kColumnMultiple * kColumnMultiple;
        const Index width = std::min(kColumnMultiple, layer.num_columns - column);
        for (Index row = 0; row < layer.num_rows; row += kBlockRows) {
            compute_block(layer, {row, std::min(kBlockRows, layer.num_rows - row), column, width});
        }
    }
}

template <class Layer>
void multiply_blocks(const Layer& layer, const Threads& threads) {
    if (layer.num_rows == 0) return;
    if (layer.num_read_columns > 0) return multiply_read_columns(layer);
    // Blocks are of about equal height, and narrow enough that every thread gets several.
    const Index num_row_blocks = divide_up(layer.num_rows, kBlockRows);
    const Index height = divide_up(layer.num_rows, num_row_blocks * kTileRows) * kTileRows;
    Index width = kBlockColumns;
    while (width > kColumnMultiple && num_row_blocks * layer.num_columns < 2 * width * threads.count()) width /= 2;
    const Index blocks_down = divide_up(layer.num_rows, height);

    // All rows go through one block of columns before the next, so its weights come from memory only once.
    threads.for_each(blocks_down * divide_up(layer.num_columns, width), [&](Index index) {
        const Index row = index % blocks_down * height;
        const Index column = index / blocks_down * width;
        const Index num_rows = std::min(height, layer.num_rows - row);
        compute_block(layer, {row, num_rows, column, std::min(width, layer.num_columns - column)});
    });
}

template <class Weight>
void run(const Linear<Weight>& layer, const Threads& threads) {
    multiply_blocks(layer, threads);
}

// Whether a layer with such weights rounds its inputs before it multiplies them.
template <class Weight>
constexpr bool kRoundsInputs = kDepthsPerStep<Weight> > 1;

#ifdef __AVX512BF16__
// What rounding takes from one row of inputs.
inline void find_rounding_error(const Linear<PairedBFloat16>& layer, const float* inputs, float* errors) {
    for (Index k = 0; k < layer.depth; k += kLanes) {
        const Floats x = load_up_to(inputs + k, layer.depth - k);
        BFloat16 rounded[kLanes];
        store(rounded, inputs_for(layer.panels, x));
        store_up_to(errors + k, x - widen(rounded), layer.depth - k);
    }
}
#endif

}  // namespace t5serve
