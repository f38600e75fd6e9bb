// A linear layer over texts that end in many pads. Only a basis of each text's pads is multiplied by the weights:
//
//     pads @ weights  =  factors @ (basis @ weights)
//
// Each text has a basis of its own, so its result does not depend on its batch.
#pragma once

#include <algorithm>
#include <vector>

#include "linear.h"
#include "pad_basis.h"
#include "scratch.h"

namespace t5serve {

// All pads would share the rounding of the first vectors, and attention would not average that out. So where a layer
// rounds its inputs, what rounding takes from so many vectors is multiplied too, as rows of its own.
constexpr Index kCorrectedVectors = 4;

struct PadRange {
    Index first_row;
    Index end_row;
};

// One text's pads, and where their vectors lie among the rows that are multiplied. The corrections follow those.
struct PaddedText {
    Index first_row;
    Index first_vector;
    Index num_corrections;
    PadBasis basis;
};

// The outputs of one text's pads, in one strip of columns.
inline void finish_pads(const Epilogue& layer, const PaddedText& text, const float* products, Index first_column) {
    const Index num_columns = std::min(kStripColumns, layer.num_columns - first_column);
    const auto load_product = [&](Index index, Strip& strip) {
        load_strip(products + (text.first_vector + index) * layer.num_columns + first_column, num_columns, strip);
    };
    thread_local Scratch<Strip> room;
    Strip* const vectors = room.reserve(kMaxRank);
    for (Index index = 0; index < text.basis.rank; index++) load_product(index, vectors[index]);
    for (Index index = 0; index < text.num_corrections; index++) {
        Strip correction;
        load_product(text.basis.rank + index, correction);
        for (Index v = 0; v < kStripVectors; v++) vectors[index][v] += correction[v];
    }
    combine(text.basis, vectors, [&](Index pad, const Strip& sums) {
        finish_row(layer, text.first_row + pad, first_column, num_columns, sums);
    });
}

// The rows that a layer multiplies in place of its inputs: each text's vectors, and then all rows that are in no basis.
struct ReducedRows {
    std::vector<PaddedText> texts;
    Index num_vectors = 0;
    std::vector<Index> plain_rows;
};

// `reduced_inputs` has room for all rows, and for each text's corrections.
inline ReducedRows reduce_rows(const Rows& inputs, const std::vector<PadRange>& ranges, float tolerance,
                               Index max_corrections, float* reduced_inputs, const Threads& threads) {
    const Index depth = inputs.depth;
    ReducedRows reduced;
    std::vector<bool> is_in_basis(inputs.count);
    for (const PadRange& range : ranges) {
        const Rows pads{range.end_row - range.first_row, depth, inputs.rows + range.first_row * depth};
        PadBasis basis = find_basis(pads, tolerance, reduced_inputs + reduced.num_vectors * depth, threads);
        if (std::count(basis.fits.begin(), basis.fits.end(), true) <= basis.rank) continue;

        std::copy(basis.fits.begin(), basis.fits.end(), is_in_basis.begin() + range.first_row);
        const Index rank = basis.rank;
        const Index num_corrections = std::min(max_corrections, rank);
        reduced.texts.push_back({range.first_row, reduced.num_vectors, num_corrections, std::move(basis)});
        reduced.num_vectors += rank + num_corrections;
    }

    for (Index row = 0; row < inputs.count; row++) {
        if (!is_in_basis[row]) reduced.plain_rows.push_back(row);
    }
    float* const plain_inputs = reduced_inputs + reduced.num_vectors * depth;
    threads.for_each(static_cast<Index>(reduced.plain_rows.size()), [&](Index index) {
        std::copy_n(inputs.rows + reduced.plain_rows[index] * depth, depth, plain_inputs + index * depth);
    });
    return reduced;
}

// Makes the pads' outputs from their vectors' products, and takes every row through the epilogue.
inline void expand_rows(const Epilogue& layer, const ReducedRows& reduced, const float* products,
                        const Threads& threads) {
    threads.for_each(divide_up(layer.num_columns, kStripColumns), [&](Index strip) {
        const Index first_column = strip * kStripColumns;
        const Index num_columns = std::min(kStripColumns, layer.num_columns - first_column);
        for (const PaddedText& text : reduced.texts) finish_pads(layer, text, products, first_column);

        const float* product = products + reduced.num_vectors * layer.num_columns;
        for (const Index row : reduced.plain_rows) {
            Strip sums;
            load_strip(product + first_column, num_columns, sums);
            finish_row(layer, row, first_column, num_columns, sums);
            product += layer.num_columns;
        }
    });
}

template <class Weight>
void run_with_pads(const Linear<Weight>& layer, const std::vector<PadRange>& ranges, float tolerance,
                   const Threads& threads) {
    const Index depth = layer.depth;
    thread_local Scratch<float> input_room;
    thread_local Scratch<float> product_room;
    float* const inputs = input_room.reserve((layer.num_rows + ranges.size() * kCorrectedVectors) * depth);
    const Index max_corrections = kRoundsInputs<Weight> ? kCorrectedVectors : 0;
    const ReducedRows reduced =
        reduce_rows({layer.num_rows, depth, layer.inputs}, ranges, tolerance, max_corrections, inputs, threads);
    if constexpr (kRoundsInputs<Weight>) {
        for (const PaddedText& text : reduced.texts) {
            for (Index index = text.first_vector; index < text.first_vector + text.num_corrections; index++) {
                find_rounding_error(layer, inputs + index * depth, inputs + (index + text.basis.rank) * depth);
            }
        }
    }

    // One pass over the weights serves the vectors and the plain rows.
    Linear<Weight> bare = layer;
    bare.num_rows = reduced.num_vectors + static_cast<Index>(reduced.plain_rows.size());
    bare.inputs = inputs;
    bare.outputs = product_room.reserve(bare.num_rows * layer.num_columns);
    bare.bias = bare.gate = bare.residual = nullptr;
    bare.activation = Activation::kNone;
    run(bare, threads);

    expand_rows(layer, reduced, bare.outputs, threads);
    input_room.release_if_large();
    product_room.release_if_large();
}

}  // namespace t5serve
