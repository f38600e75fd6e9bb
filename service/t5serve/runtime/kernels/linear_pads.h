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
template <class Weight>
void finish_pads(const Linear<Weight>& layer, const PaddedText& text, const float* products, Index first_column) {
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
    combine(text.basis, vectors, num_columns, [&](Index pad, const Strip& sums) {
        finish_row(layer, text.first_row + pad, first_column, num_columns, sums);
    });
}

template <class Weight>
void run_with_pads(const Linear<Weight>& layer, const std::vector<PadRange>& ranges, float tolerance,
                   const Threads& threads) {
    const Index depth = layer.depth;
    const Index width = layer.num_columns;
    thread_local Scratch<float> input_room;
    thread_local Scratch<float> product_room;
    float* const inputs = input_room.reserve((layer.num_rows + ranges.size() * kCorrectedVectors) * depth);

    // Find each text's basis. Its vectors are the first rows to be multiplied.
    std::vector<PaddedText> texts;
    std::vector<bool> is_in_basis(layer.num_rows);
    Index num_vectors = 0;
    for (const PadRange& range : ranges) {
        const Pads pads{range.end_row - range.first_row, depth, layer.inputs + range.first_row * depth};
        float* const vectors = inputs + num_vectors * depth;
        PadBasis basis = find_basis(pads, tolerance, vectors, threads);
        if (std::count(basis.fits.begin(), basis.fits.end(), true) <= basis.rank) continue;

        const Index num_corrections = kRoundsInputs<Weight> ? std::min(kCorrectedVectors, basis.rank) : 0;
        if constexpr (kRoundsInputs<Weight>) {
            for (Index index = 0; index < num_corrections; index++) {
                find_rounding_error(layer, vectors + index * depth, vectors + (basis.rank + index) * depth);
            }
        }
        std::copy(basis.fits.begin(), basis.fits.end(), is_in_basis.begin() + range.first_row);
        texts.push_back({range.first_row, num_vectors, num_corrections, std::move(basis)});
        num_vectors += texts.back().basis.rank + num_corrections;
    }

    // All other rows follow as they are, so that one pass over the weights serves both.
    std::vector<Index> plain_rows;
    for (Index row = 0; row < layer.num_rows; row++) {
        if (!is_in_basis[row]) plain_rows.push_back(row);
    }
    const auto num_plain_rows = static_cast<Index>(plain_rows.size());
    threads.for_each(num_plain_rows, [&](Index index) {
        std::copy_n(layer.inputs + plain_rows[index] * depth, depth, inputs + (num_vectors + index) * depth);
    });
    Linear<Weight> bare = layer;
    bare.num_rows = num_vectors + num_plain_rows;
    bare.inputs = inputs;
    bare.outputs = product_room.reserve(bare.num_rows * width);
    bare.bias = bare.gate = bare.residual = nullptr;
    bare.activation = Activation::kNone;
    run(bare, threads);

    // Make the pads' outputs from the vectors' products, and take every row through the steps that follow.
    threads.for_each(divide_up(width, kStripColumns), [&](Index strip) {
        const Index first_column = strip * kStripColumns;
        const Index num_columns = std::min(kStripColumns, width - first_column);
        for (const PaddedText& text : texts) finish_pads(layer, text, bare.outputs, first_column);
        for (Index index = 0; index < num_plain_rows; index++) {
            Strip sums;
            load_strip(bare.outputs + (num_vectors + index) * width + first_column, num_columns, sums);
            finish_row(layer, plain_rows[index], first_column, num_columns, sums);
        }
    });
    input_room.release_if_large();
    product_room.release_if_large();
}

}  // namespace t5serve
