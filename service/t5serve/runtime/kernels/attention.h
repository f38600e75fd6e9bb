// Relative-bias attention on packed rows. `attend` in the exporter's model/attention.py is the definition.
//
// As in FlashAttention, keys come a block at a time and the softmax is kept up to date as they do, so nothing of
// size queries x keys is made. Queries lie across a vector's lanes, so the softmax never sums across a vector.
// Scores are multiplied by log2(e), since a power of 2 is cheaper than a power of e.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "activations.h"
#include "threads.h"
#include "tile.h"

namespace t5serve {

constexpr Index kQueriesPerTask = 512;
constexpr Index kKeysPerBlock = 96;
constexpr Index kHeadsPerLoneQuery = 4;
constexpr Index kRowsAhead = 6;
constexpr float kLowestScore = -1e30F;

// Rows lie too far apart for the CPU to foresee which comes next.
INLINE void prefetch_row(const float* row, Index count) {
    for (Index i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(row + i);
}

struct Attention {
    Index num_texts;
    Index num_heads;
    Index d_kv;
    float scale;
    const float* queries;  // [tokens, heads * d_kv]
    const float* keys;     // [any number of rows, heads * d_kv]
    const float* values;
    Index row_stride;  // of these three, which may lie side by side in one matrix

    const Index* query_starts;     // [texts + 1]
    const Index* first_positions;  // [texts]: where a text's first query stands among its keys
    const Index* num_keys;         // [texts]
    const Index* key_rows;         // [texts, max_keys]
    const Index* key_positions;    // [texts or 1, max_keys], ascending. A mask leaves gaps.
    Index positions_stride;        // 0 if the texts share them
    const Index* num_read;         // [texts]: the outputs of a text's later queries are never read
    Index max_keys;

    const float* bias_table;     // [heads, buckets]
    const Index* bucket_lookup;  // by key position minus query position, from -max_distance to max_distance
    Index num_buckets;
    Index max_distance;
    const float* head_mask;  // [texts, heads]
    float* outputs;          // [tokens, heads * d_kv]

    Index offset(Index row, Index head) const { return row * row_stride + head * d_kv; }

    float* output(Index row, Index head) const { return outputs + (row * num_heads + head) * d_kv; }

    Index key_offset(Index text, Index key, Index head) const { return offset(key_rows[text * max_keys + key], head); }

    Index key_position(Index text, Index key) const { return key_positions[text * positions_stride + key]; }

    INLINE void prefetch(const float* rows, Index text, Index key, Index head, Index count) const {
        if (key < num_keys[text]) prefetch_row(rows + key_offset(text, key, head), count);
    }

    float bias(Index head, Index relative_position) const {
        const Index clipped = std::clamp(relative_position, -max_distance, max_distance);
        return kLog2E * bias_table[head * num_buckets + bucket_lookup[clipped + max_distance]];
    }
};

// Some neighbouring queries of one text, in one head. A lone query's task has several heads.
struct AttentionTask {
    Index text;
    Index head;
    Index first_query;  // within the text
    Index num_queries;
};

// One number for each query of a tile.
struct PerQuery {
    Floats vectors[kTileVectors];

    Floats& operator[](Index v) { return vectors[v]; }

    void set(Index query, float number) { store(reinterpret_cast<char*>(this) + query * sizeof number, number); }

    float get(Index query) const { return load<float>(reinterpret_cast<const char*>(this) + query * sizeof(float)); }
};

// A tile of queries, and their softmax over the keys so far.
struct QueryTile {
    PerQuery* queries;  // [d_kv]
    PerQuery* context;  // [d_kv]: the sum of 2^(score - top_score) * value
    PerQuery total;     // the sum of 2^(score - top_score)
    PerQuery top_score;
};

// The keys among kKeysPerBlock neighbouring positions.
struct KeyBlock {
    Index num_keys;
    Index* positions;  // [keys], counted from the first
    float* keys;       // [keys, d_kv]
    float* values;
};

// The bias is the same along each diagonal, so query q's bias for the key at position p is `diagonals[q - p]`.
inline void attend_to_block(QueryTile& tile, const KeyBlock block, const float* diagonals, const Index d_kv) {
    PerQuery* const queries = tile.queries;
    PerQuery* const context = tile.context;

    // scores = bias + keys @ queries
    PerQuery scores[kKeysPerBlock];
    PerQuery top_score = tile.top_score;
    multiply(
        0, block.num_keys, d_kv, [&](Index k, Index v) { return load(diagonals + v * kLanes - block.positions[k]); },
        [&](Index k, Index d) { return block.keys[k * d_kv + d]; }, [&](Index d, Index v) { return queries[d][v]; },
        [&](Index k, Index v, Floats score) {
            scores[k][v] = score;
            top_score[v] = at_least(top_score[v], score);
        });

    // If the top score has risen, all that was summed before shrinks to match.
    PerQuery shrink;
    PerQuery total;
    UNROLL for (Index v = 0; v < kTileVectors; v++) {
        shrink[v] = exp2_negative(tile.top_score[v] - top_score[v]);
        total[v] = Floats{};
    }
    for (Index k = 0; k < block.num_keys; k++) {
        UNROLL for (Index v = 0; v < kTileVectors; v++) {
            scores[k][v] = exp2_negative(scores[k][v] - top_score[v]);
            total[v] += scores[k][v];
        }
    }
    UNROLL for (Index v = 0; v < kTileVectors; v++) tile.total[v] = tile.total[v] * shrink[v] + total[v];
    tile.top_score = top_score;

    // context += values' transpose @ the exponentials
    multiply(
        0, d_kv, block.num_keys, [](Index, Index) { return Floats{}; },
        [&](Index d, Index k) { return block.values[k * d_kv + d]; }, [&](Index k, Index v) { return scores[k][v]; },
        [&](Index d, Index v, Floats sum) { context[d][v] = context[d][v] * shrink[v] + sum; });
}

// Fills the block with the keys and values from `first_key` on.
INLINE void read_keys(const Attention& attention, const AttentionTask& task, Index first_key, KeyBlock& block) {
    const Index d_kv = attention.d_kv;
    block.num_keys = 0;
    for (Index key = first_key; key < attention.num_keys[task.text]; key++) {
        const Index position = attention.key_position(task.text, key) - attention.key_position(task.text, first_key);
        if (position >= kKeysPerBlock) return;
        attention.prefetch(attention.keys, task.text, key + kRowsAhead, task.head, d_kv);
        attention.prefetch(attention.values, task.text, key + kRowsAhead, task.head, d_kv);
        const Index offset = attention.key_offset(task.text, key, task.head);
        std::memcpy(block.keys + block.num_keys * d_kv, attention.keys + offset, d_kv * sizeof(float));
        std::memcpy(block.values + block.num_keys * d_kv, attention.values + offset, d_kv * sizeof(float));
        block.positions[block.num_keys++] = position;
    }
}

inline void attend_with_many_queries(const Attention attention, const AttentionTask task) {
    const Index d_kv = attention.d_kv;
    const Index num_tiles = divide_up(task.num_queries, kTileColumns);
    const Index first_row = attention.query_starts[task.text] + task.first_query;
    const Index first_position = attention.first_positions[task.text] + task.first_query;
    thread_local std::vector<PerQuery> tile_memory;
    thread_local std::vector<float> block_memory;
    tile_memory.assign(2 * num_tiles * d_kv, PerQuery{});
    block_memory.resize(2 * kKeysPerBlock * d_kv);

    // Transpose the queries, so that they lie across the lanes.
    QueryTile tiles[kQueriesPerTask / kTileColumns];
    for (Index index = 0; index < num_tiles; index++) {
        tiles[index] = {&tile_memory[2 * index * d_kv], &tile_memory[(2 * index + 1) * d_kv], {}, {}};
        for (Floats& score : tiles[index].top_score.vectors) score = broadcast(kLowestScore);
    }
    const float query_scale = attention.scale * kLog2E;
    for (Index q = 0; q < task.num_queries; q++) {
        const float* query = attention.queries + attention.offset(first_row + q, task.head);
        if (q + kRowsAhead < task.num_queries) prefetch_row(query + kRowsAhead * attention.row_stride, d_kv);
        PerQuery* const transposed = tiles[q / kTileColumns].queries;
        for (Index d = 0; d < d_kv; d++) transposed[d].set(q % kTileColumns, query[d] * query_scale);
    }

    Index positions[kKeysPerBlock];
    KeyBlock block{0, positions, block_memory.data(), block_memory.data() + kKeysPerBlock * d_kv};
    float diagonal_memory[kKeysPerBlock + kQueriesPerTask];
    float* const diagonals = diagonal_memory + kKeysPerBlock;
    for (Index first_key = 0; first_key < attention.num_keys[task.text]; first_key += block.num_keys) {
        read_keys(attention, task, first_key, block);
        const Index relative_position = attention.key_position(task.text, first_key) - first_position;
        for (Index diagonal = -positions[block.num_keys - 1]; diagonal < num_tiles * kTileColumns; diagonal++) {
            diagonals[diagonal] = attention.bias(task.head, relative_position - diagonal);
        }
        for (Index index = 0; index < num_tiles; index++) {
            attend_to_block(tiles[index], block, diagonals + index * kTileColumns, d_kv);
        }
    }

    // A factor on a head's weights is the same factor on its weighted sum of values.
    const float head_factor = attention.head_mask[task.text * attention.num_heads + task.head];
    for (Index q = 0; q < task.num_queries; q++) {
        const PerQuery* const context = tiles[q / kTileColumns].context;
        const float factor = head_factor / tiles[q / kTileColumns].total.get(q % kTileColumns);
        float* output = attention.output(first_row + q, task.head);
        if (q + kRowsAhead < task.num_queries)
            prefetch_row(attention.output(first_row + q + kRowsAhead, task.head), d_kv);
        for (Index d = 0; d < d_kv; d++) output[d] = context[d].get(q % kTileColumns) * factor;
    }
}

// Turns scores into 2^(score - top score), in place, and returns their sum. `count` is a multiple of kLanes.
inline float exponentiate(float* scores, Index count) {
    const float top_score = *std::max_element(scores, scores + count);
    Floats total{};
    for (Index k = 0; k < count; k += kLanes) {
        const Floats exponential = exp2_negative(load(scores + k) - top_score);
        store(scores + k, exponential);
        total += exponential;
    }
    return sum_lanes(total);
}

// A decoder's step has one query for each text, which would fill one lane. So here d_kv lies across the lanes.
// The time goes to reading the KV cache, and taking several heads together reads it in longer runs.
inline void attend_with_lone_query(const Attention attention, const AttentionTask task) {
    const Index d_kv = attention.d_kv;
    const Index num_heads = std::min(kHeadsPerLoneQuery, attention.num_heads - task.head);
    const Index num_keys = attention.num_keys[task.text];
    const Index position = attention.first_positions[task.text];
    const Index offset = attention.offset(attention.query_starts[task.text], task.head);
    const Index padded_keys = divide_up(num_keys, kLanes) * kLanes;
    thread_local std::vector<float> score_memory;
    score_memory.assign(num_heads * padded_keys, kLowestScore);
    float* const scores = score_memory.data();  // [heads, padded_keys]

    for (Index k = 0; k < num_keys; k++) {
        attention.prefetch(attention.keys, task.text, k + kRowsAhead, task.head, num_heads * d_kv);
        const Index key_offset = attention.key_offset(task.text, k, task.head);
        for (Index h = 0; h < num_heads; h++) {
            const float* query = attention.queries + offset + h * d_kv;
            const float* key = attention.keys + key_offset + h * d_kv;
            Floats products{};
            for (Index d = 0; d < d_kv; d += kLanes) {
                products += load_up_to(query + d, d_kv - d) * load_up_to(key + d, d_kv - d);
            }
            const float bias = attention.bias(task.head + h, attention.key_position(task.text, k) - position);
            scores[h * padded_keys + k] = sum_lanes(products) * attention.scale * kLog2E + bias;
        }
    }

    float factors[kHeadsPerLoneQuery];
    for (Index h = 0; h < num_heads; h++) {
        const float head_factor = attention.head_mask[task.text * attention.num_heads + task.head + h];
        factors[h] = head_factor / exponentiate(scores + h * padded_keys, padded_keys);
    }

    float* const output = attention.output(attention.query_starts[task.text], task.head);
    std::fill_n(output, num_heads * d_kv, 0.0F);
    for (Index k = 0; k < num_keys; k++) {
        attention.prefetch(attention.values, task.text, k + kRowsAhead, task.head, num_heads * d_kv);
        const float* value = attention.values + attention.key_offset(task.text, k, task.head);
        for (Index h = 0; h < num_heads; h++) {
            const float weight = scores[h * padded_keys + k] * factors[h];
            for (Index d = h * d_kv; d < (h + 1) * d_kv; d++) output[d] += weight * value[d];
        }
    }
}

inline void run(const Attention& attention, const Threads& threads) {
    std::vector<AttentionTask> tasks;
    const auto count_queries = [&](Index text) {
        return attention.query_starts[text + 1] - attention.query_starts[text];
    };
    for (Index text = 0; text < attention.num_texts; text++) {
        const Index num_read = attention.num_read[text];
        const Index heads_per_task = count_queries(text) == 1 ? kHeadsPerLoneQuery : 1;
        for (Index head = 0; head < attention.num_heads; head += heads_per_task) {
            for (Index first = 0; first < num_read; first += kQueriesPerTask) {
                tasks.push_back({text, head, first, std::min(kQueriesPerTask, num_read - first)});
            }
        }
    }
    threads.for_each(static_cast<Index>(tasks.size()), [&](Index index) {
        const AttentionTask& task = tasks[index];
        if (count_queries(task.text) == 1) {
            attend_with_lone_query(attention, task);
        } else {
            attend_with_many_queries(attention, task);
        }
    });
}

}  // namespace t5serve
