// The operator `RelativeAttention`: it checks its inputs, and hands them to the kernel.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "attention.h"
#include "custom_op.h"

namespace t5serve {

class AttentionOperator {
   public:
    static constexpr const char* kName = "RelativeAttention";
    // Inputs 11 to 16 lay out the padded batch, which only the stock body needs.
    static constexpr ort::ElementType kInputTypes[] = {kFloat, kFloat,     kFloat,     kInt64, kInt64, kInt64, kInt64,
                                                       kInt64, kFloat,     kInt64,     kFloat, kInt64, kInt64, kInt64,
                                                       kInt64, ort::kBool, ort::kBool, kInt64, kInt64};
    static constexpr std::size_t kMostOutputs = 1;
    static constexpr std::array<int, 0> kInPlace{};

    static bool is_required(std::size_t input) { return input == 0 || (3 <= input && input < 11); }

    explicit AttentionOperator(const ort::KernelInfo* info)
        : layer_(integer_attribute(info, "layer")), scale_(float_attribute(info, "scale")) {}

    void compute(ort::KernelContext* context, const Threads& threads) const {
        const Input queries(context, 0, "queries");
        const Input keys(context, 1, "keys");
        const Input values(context, 2, "values");
        const bool is_merged = keys.is_absent();  // then each row of queries goes on with its key and its value
        const Index num_tokens = queries.size(0);
        const Index num_rows = is_merged ? num_tokens : keys.size(0);
        const Index width = is_merged ? queries.size(1) / 3 : queries.size(1);
        require(values.is_absent() == is_merged, "keys and values come together");

        Attention attention{};
        attention.scale = scale_;
        attention.row_stride = is_merged ? 3 * width : width;
        attention.queries = queries.data<float>({num_tokens, attention.row_stride});
        attention.keys = is_merged ? attention.queries + width : keys.data<float>({num_rows, width});
        attention.values = is_merged ? attention.queries + 2 * width : values.data<float>({num_rows, width});
        read_texts(context, attention, num_tokens, num_rows);
        read_key_positions(context, attention);
        read_heads(context, attention);
        require(width > 0 && width % attention.num_heads == 0, "the width is not a multiple of the heads");
        attention.d_kv = width / attention.num_heads;
        attention.outputs = make_output(context, 0, num_tokens, width);
        const std::vector<Index> num_read = count_read_queries(context, attention, num_tokens);
        attention.num_read = num_read.data();
        const Index num_live_rows = count_live_rows(context, 17, num_tokens);
        while (attention.query_starts[attention.num_texts] > num_live_rows) attention.num_texts--;
        run(attention, threads);
    }

   private:
    static void read_texts(ort::KernelContext* context, Attention& attention, Index num_tokens, Index num_rows) {
        const Input key_rows(context, 6, "key_rows");
        const Index num_texts = key_rows.size(0);
        attention.num_texts = num_texts;
        attention.max_keys = key_rows.size(1);
        attention.query_starts = Input(context, 3, "query_starts").data<Index>({num_texts + 1});
        attention.first_positions = Input(context, 4, "first_positions").data<Index>({num_texts});
        attention.num_keys = Input(context, 5, "num_keys").data<Index>({num_texts});
        attention.key_rows = key_rows.data<Index>({num_texts, kAnySize});

        const Index* starts = attention.query_starts;
        const bool is_whole = starts[0] == 0 && starts[num_texts] == num_tokens;
        require(is_whole && std::is_sorted(starts, starts + num_texts + 1), "query_starts is out of range");
        require_within(attention.first_positions, num_texts, 0, INT32_MAX, "first_positions is out of range");
        require_within(attention.num_keys, num_texts, 1, attention.max_keys, "num_keys is out of range");
        require_within(attention.key_rows, num_texts * attention.max_keys, 0, num_rows - 1, "key_rows is out of range");
    }

    static void read_key_positions(ort::KernelContext* context, Attention& attention) {
        const Input input(context, 7, "key_positions");
        const bool is_shared = input.size(0) == 1;
        attention.key_positions = input.data<Index>({is_shared ? 1 : attention.num_texts, 1, attention.max_keys});
        attention.positions_stride = is_shared ? 0 : attention.max_keys;
        for (Index text = 0; text < attention.num_texts; text++) {
            const Index* first = attention.key_positions + text * attention.positions_stride;
            const Index* end = first + attention.num_keys[text];
            const bool is_ascending = std::adjacent_find(first, end, std::greater_equal<>()) == end;
            require(is_ascending && 0 <= *first && end[-1] <= INT32_MAX, "key_positions is out of range");
        }
    }

    // For each text, its queries up to the last one that is read. Only the last layer is told which rows those are.
    static std::vector<Index> count_read_queries(ort::KernelContext* context, const Attention& attention,
                                                 Index num_tokens) {
        const Index* starts = attention.query_starts;
        std::vector<Index> counts(attention.num_texts);
        const Input input(context, 18, "read_rows");
        if (input.is_absent()) {
            for (Index text = 0; text < attention.num_texts; text++) counts[text] = starts[text + 1] - starts[text];
            return counts;
        }
        const Index* rows = read_rows(input, input.size(0), num_tokens);
        for (Index index = 0; index < input.size(0); index++) {
            const Index text = std::upper_bound(starts, starts + attention.num_texts, rows[index]) - starts - 1;
            counts[text] = std::max(counts[text], rows[index] - starts[text] + 1);
        }
        return counts;
    }

    void read_heads(ort::KernelContext* context, Attention& attention) const {
        const Input tables(context, 8, "bias_tables");
        const Input lookup(context, 9, "bucket_lookup");
        const Index num_layers = tables.size(0);
        const Index num_heads = tables.size(1);
        require(0 <= layer_ && layer_ < num_layers && num_heads > 0, "bias_tables lacks this layer");
        attention.num_heads = num_heads;
        attention.num_buckets = tables.size(2);
        attention.max_distance = lookup.size(0) / 2;
        const Index num_positions = 2 * attention.max_distance + 1;
        attention.bucket_lookup = lookup.data<Index>({num_positions});
        require_within(attention.bucket_lookup, num_positions, 0, attention.num_buckets - 1,
                       "a bucket is out of range");

        const auto* all_tables = tables.data<float>({num_layers, num_heads, kAnySize});
        const auto* all_masks =
            Input(context, 10, "head_mask").data<float>({num_layers, attention.num_texts, num_heads});
        attention.bias_table = all_tables + layer_ * num_heads * attention.num_buckets;
        attention.head_mask = all_masks + layer_ * attention.num_texts * num_heads;
    }

    Index layer_;
    float scale_;
};

}  // namespace t5serve
