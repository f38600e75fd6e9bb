// Write a text's pads as  factors @ basis,  each within a tolerance of its own length.
//
// A diffusion prompt is a few words and hundreds of pads. Where the pads are attended to, each has a row of its own,
// but together they span few directions. Those are found on a sketch of the rows, which is short enough to stay in the
// cache. The sketch only guides: every row is then checked at its full length, so the bound holds for any input.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "activations.h"
#include "scratch.h"
#include "threads.h"
#include "tile.h"

namespace t5serve {

constexpr Index kSketchWidth = 512;
constexpr Index kMaxRank = kSketchWidth / 2;
// A sketch misjudges a length by a few percent, so it aims below the limit, by this factor on the square.
constexpr float kSketchMargin = 0.6F;
// float32 cannot match a row more closely than this share of its length.
constexpr float kLeastTolerance = 1e-6F;
constexpr Index kPadsPerTask = 32;
constexpr Index kStripColumns = 512;  // one thread takes so many columns of all the pads at a time
constexpr Index kStripVectors = kStripColumns / kLanes;

struct Rows {
    Index count;
    Index depth;
    const float* rows;  // [count, depth]
};

struct PadBasis {
    Index rank = 0;
    std::vector<Index> pivots;   // [rank]: the pad that each vector was taken from
    std::vector<float> factors;  // [pads and zeros to fill a tile, kMaxRank]
    std::vector<Index> ranks;    // [pads]: a pad's later factors are zeros
    std::vector<float> limits;   // [pads]: the largest squared error that is allowed
    std::vector<bool> fits;      // [pads]: the others must be multiplied as they are

    float factor(Index pad, Index vector) const { return factors[pad * kMaxRank + vector]; }
};

using Sketch = Floats[kSketchWidth / kLanes];
using Strip = Floats[kStripVectors];

// For a tile of pads: sums = their factors @ vectors
NOINLINE void combine_tile(const PadBasis& basis, Index first_pad, Index num_pads, const Strip* vectors, Strip* sums) {
    const Index rank = *std::max_element(&basis.ranks[first_pad], &basis.ranks[first_pad] + num_pads);
    const float* const factors = &basis.factors[first_pad * kMaxRank];
    for (Index tile = 0; tile < kStripVectors; tile += kTileVectors) {
        multiply_tile<kTileRows>(
            0, rank, [](Index, Index) { return Floats{}; },
            [&](Index row, Index k) { return factors[row * kMaxRank + k]; },
            [&](Index k, Index v) { return vectors[k][tile + v]; },
            [&](Index row, Index v, Floats sum) { sums[row][tile + v] = sum; });
    }
}

// Calls use(pad, its factors @ vectors) for each pad that fits. `vectors` holds one strip of columns.
template <class Use>
void combine(const PadBasis& basis, const Strip* vectors, Use use) {
    const auto num_pads = static_cast<Index>(basis.ranks.size());
    Strip sums[kTileRows];
    for (Index first = 0; first < num_pads; first += kTileRows) {
        const Index height = std::min(kTileRows, num_pads - first);
        combine_tile(basis, first, height, vectors, sums);
        for (Index row = 0; row < height; row++) {
            if (basis.fits[first + row]) use(first + row, sums[row]);
        }
    }
}

// Reads up to a strip of a row. The rest of the strip is zeros.
INLINE void load_strip(const float* from, Index count, Strip& strip) {
    for (Index v = 0; v < kStripVectors; v++) {
        strip[v] = v * kLanes < count ? load_up_to(from + v * kLanes, count - v * kLanes) : Floats{};
    }
}

// A sign bit for each channel, which looks random and is the same in every run.
inline std::vector<std::uint32_t> random_signs(Index depth) {
    std::vector<std::uint32_t> signs(depth + kLanes);
    for (std::uint32_t channel = 0; channel < signs.size(); channel++) {
        const std::uint32_t mixed = channel * 0x9E3779B9U;
        signs[channel] = (mixed ^ mixed >> 15) * 0x85EBCA6BU & 0x80000000U;
    }
    return signs;
}

// Folds a row into its sketch (a CountSketch), and returns the largest squared error that the row may have.
//
// A row's length can be nearly all one outlier channel, and a share of that would say little of the others. So the
// tolerance is a share of sum(|x|) / sqrt(depth), which is never above the length, and in which an outlier is small.
inline float sketch_row(const float* row, Index depth, const std::uint32_t* signs, float tolerance, Sketch& sketch) {
    std::fill(std::begin(sketch), std::end(sketch), Floats{});
    Floats magnitudes{};
    Floats squares{};
    for (Index first = 0; first < depth; first += kSketchWidth) {
        Floats own_magnitudes{};
        Floats own_squares{};
        for (Index k = first; k < std::min(depth, first + kSketchWidth); k += kLanes) {
            const Floats x = load_up_to(row + k, depth - k);
            sketch[(k - first) / kLanes] += Floats(Bits(x) ^ load<Bits>(signs + k));
            own_magnitudes += absolute(x);
            own_squares += x * x;
        }
        magnitudes += own_magnitudes;
        squares += own_squares;
    }
    const float allowed = tolerance * sum_lanes(magnitudes) / std::sqrt(static_cast<float>(depth));
    return std::max(kLeastTolerance * kLeastTolerance * sum_lanes(squares), allowed * allowed);
}

INLINE float dot(const Sketch& a, const Sketch& b) {
    Floats sums[4]{};
    for (Index v = 0; v < kSketchWidth / kLanes; v += 4) {
        UNROLL for (Index i = 0; i < 4; i++) sums[i] += a[v + i] * b[v + i];
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Subtracts a multiple of the direction, and returns the square of what is left.
INLINE float subtract(Sketch& residual, float factor, const Sketch& direction) {
    Floats sums[4]{};
    for (Index v = 0; v < kSketchWidth / kLanes; v += 4) {
        UNROLL for (Index i = 0; i < 4; i++) {
            residual[v + i] -= factor * direction[v + i];
            sums[i] += residual[v + i] * residual[v + i];
        }
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Gram-Schmidt on the sketches. Each step takes the pad that is farthest from its limit as the next vector, and
// subtracts that direction from every pad that is not yet within its own.
inline void choose_factors(Sketch* residuals, Index max_rank, PadBasis& basis) {
    std::vector<Index> open_pads;
    std::vector<float> excess(basis.limits.size());  // a residual's square, over its limit
    for (Index pad = 0; pad < static_cast<Index>(basis.limits.size()); pad++) {
        if (!std::isnormal(basis.limits[pad])) continue;  // the row is not finite, or too large or small to square
        open_pads.push_back(pad);
        excess[pad] = dot(residuals[pad], residuals[pad]) / basis.limits[pad];
    }

    while (true) {
        // The vectors so far were fitted to the sketch, so it understates what they leave.
        const float unused = 1 - static_cast<float>(basis.rank) / kSketchWidth;
        for (const Index pad : open_pads) basis.fits[pad] = excess[pad] <= kSketchMargin * unused * unused;
        const auto fits = [&](Index pad) { return basis.fits[pad]; };
        open_pads.erase(std::remove_if(open_pads.begin(), open_pads.end(), fits), open_pads.end());
        if (open_pads.empty() || basis.rank == max_rank) return;

        const auto is_closer = [&](Index a, Index b) { return excess[a] < excess[b]; };
        const Index pivot = *std::max_element(open_pads.begin(), open_pads.end(), is_closer);
        const float inverse_length = 1 / std::sqrt(dot(residuals[pivot], residuals[pivot]));
        Sketch direction;
        for (Index v = 0; v < kSketchWidth / kLanes; v++) direction[v] = residuals[pivot][v] * inverse_length;

        for (const Index pad : open_pads) {
            const float factor = dot(residuals[pad], direction);
            basis.factors[pad * kMaxRank + basis.rank] = factor;
            excess[pad] = subtract(residuals[pad], factor, direction) / basis.limits[pad];
            basis.ranks[pad] = basis.rank + 1;
        }
        basis.pivots.push_back(pivot);
        basis.rank++;
    }
}

// One strip of the vectors at their full length. Each is its pivot's row, less what the earlier ones explain.
inline void make_vectors(const Rows& pads, const PadBasis& basis, Index first_column, Strip* vectors) {
    for (Index index = 0; index < basis.rank; index++) {
        const Index pivot = basis.pivots[index];
        Strip& vector = vectors[index];
        load_strip(pads.rows + pivot * pads.depth + first_column, pads.depth - first_column, vector);
        const float inverse = 1 / basis.factor(pivot, index);
        for (Index tile = 0; tile < kStripVectors; tile += kTileVectors) {
            multiply_tile<1>(
                0, index, [&](Index, Index v) { return vector[tile + v]; },
                [&](Index, Index k) { return -basis.factor(pivot, k); },
                [&](Index k, Index v) { return vectors[k][tile + v]; },
                [&](Index, Index v, Floats rest) { vector[tile + v] = rest * inverse; });
        }
    }
}

// Writes the vectors, [rank, depth], and takes `fits` from each pad that they do not give within its limit.
inline void make_vectors_and_check(const Rows& pads, PadBasis& basis, float* all_vectors, const Threads& threads) {
    const Index num_strips = divide_up(pads.depth, kStripColumns);
    std::vector<float> squares(num_strips * pads.count);
    threads.for_each(num_strips, [&](Index strip) {
        const Index first_column = strip * kStripColumns;
        const Index num_columns = std::min(kStripColumns, pads.depth - first_column);
        thread_local Scratch<Strip> room;
        Strip* const vectors = room.reserve(kMaxRank);
        make_vectors(pads, basis, first_column, vectors);
        for (Index index = 0; index < basis.rank; index++) {
            std::memcpy(all_vectors + index * pads.depth + first_column, vectors[index], num_columns * sizeof(float));
        }
        combine(basis, vectors, [&](Index pad, const Strip& combined) {
            const float* const row = pads.rows + pad * pads.depth + first_column;
            Floats sums{};
            for (Index k = 0; k < num_columns; k += kLanes) {
                if (pad + kTileRows < pads.count) __builtin_prefetch(row + kTileRows * pads.depth + k);
                const Floats error = load_up_to(row + k, num_columns - k) - combined[k / kLanes];
                sums += error * error;
            }
            squares[strip * pads.count + pad] = sum_lanes(sums);
        });
    });

    for (Index pad = 0; pad < pads.count; pad++) {
        float square = 0;
        for (Index strip = 0; strip < num_strips; strip++) square += squares[strip * pads.count + pad];
        basis.fits[pad] = basis.fits[pad] && square <= basis.limits[pad];
    }
}

// `vectors` has room for half as many rows as there are pads. Where a basis would not pay, no pad fits.
inline PadBasis find_basis(const Rows& pads, float tolerance, float* vectors, const Threads& threads) {
    PadBasis basis;
    basis.factors.resize((pads.count + kTileRows) * kMaxRank);
    basis.ranks.resize(pads.count);
    basis.limits.resize(pads.count);
    basis.fits.resize(pads.count);

    thread_local Scratch<Sketch> room;
    Sketch* const sketches = room.reserve(pads.count);
    const std::vector<std::uint32_t> signs = random_signs(pads.depth);
    threads.for_each(divide_up(pads.count, kPadsPerTask), [&](Index task) {
        for (Index pad = task * kPadsPerTask; pad < std::min(pads.count, (task + 1) * kPadsPerTask); pad++) {
            const float* const row = pads.rows + pad * pads.depth;
            basis.limits[pad] = sketch_row(row, pads.depth, signs.data(), tolerance, sketches[pad]);
        }
    });
    choose_factors(sketches, std::min(kMaxRank, pads.count / 2), basis);
    room.release_if_large();

    const Index num_saved_rows = std::count(basis.fits.begin(), basis.fits.end(), true) - basis.rank;
    if (num_saved_rows < pads.count / 4) {
        basis.rank = 0;
        basis.fits.assign(pads.count, false);
        return basis;
    }
    make_vectors_and_check(pads, basis, vectors, threads);
    return basis;
}

}  // namespace t5serve
