// The operators that read a tensor's rows for a request, and that edit them.
#pragma once

#include <array>
#include <cstdint>

#include "custom_op.h"
#include "norm.h"
#include "site.h"

namespace t5serve {

// A matrix, or some neighbouring columns of one.
struct Columns {
    const float* first;
    Index num_rows;
    Index width;
    Index row_stride;
};

// A tap: the output gets the rows that the input lists.
void take_rows(ort::KernelContext* context, std::size_t input, std::size_t output, const Columns& from) {
    const Input wanted(context, input, "rows");
    const Index count = wanted.size(0);
    const Index* rows = read_rows(wanted, count, from.num_rows);
    float* const taken = make_output(context, output, count, from.width);
    for (Index i = 0; i < count; i++)
        std::copy_n(from.first + rows[i] * from.row_stride, from.width, taken + i * from.width);
}

class TakeThirdsOperator {
   public:
    static constexpr const char* kName = "TakeThirds";
    static constexpr ort::ElementType kInputTypes[] = {kFloat, kInt64, kInt64, kInt64};
    static constexpr std::size_t kMostOutputs = 3;
    static constexpr std::array<int, 0> kInPlace{};

    static bool is_required(std::size_t) { return true; }

    explicit TakeThirdsOperator(const ort::KernelInfo*) {}

    static void compute(ort::KernelContext* context, const Threads&) {
        const Input input(context, 0, "merged");
        const Index num_rows = input.size(0);
        const Index width = input.size(1) / 3;
        const auto* merged = input.data<float>({num_rows, 3 * width});
        for (int third = 0; third < 3; third++) {
            take_rows(context, 1 + third, third, {merged + third * width, num_rows, width, 3 * width});
        }
    }
};

class SiteOperator {
   public:
    static constexpr const char* kName = "Site";
    static constexpr ort::ElementType kInputTypes[] = {kFloat, kInt64, kFloat, kFloat, kInt64,
                                                       kInt64, kInt64, kFloat, kFloat};
    static constexpr std::size_t kMostOutputs = 3;  // the tensor, its tapped rows, and its norm
    static constexpr std::array<int, 2> kInPlace{0, 2};

    static bool is_required(std::size_t input) { return input != 2 && input != 3; }

    explicit SiteOperator(const ort::KernelInfo* info) : epsilon_(float_attribute(info, "epsilon")) {}

    void compute(ort::KernelContext* context, const Threads&) const {
        const Input input(context, 0, "tensor");
        const Index num_rows = input.size(0);
        const Index width = input.size(1);
        float* const tensor = make_output_in(input.data<float>({num_rows, width}), context, 0, num_rows, width);
        const Edits edits = read_edits(context, num_rows, width);
        apply(edits, tensor);

        if (const auto* stale = Input(context, 2, "normed").data<float>({num_rows, width})) {
            const auto* weight = Input(context, 3, "norm_weight").data<float>({width});
            require(weight != nullptr, "a norm needs its weight");
            const Norm norm{num_rows, width,  epsilon_,
                            tensor,   weight, make_output_in(stale, context, 2, num_rows, width)};
            for (Index edit = 0; edit < edits.count; edit++) normalize_row(norm, edits.edited_rows[edit]);
        }

        take_rows(context, 1, 1, {tensor, num_rows, width, width});
    }

   private:
    static Edits read_edits(ort::KernelContext* context, Index num_rows, Index width) {
        const Input edited_rows(context, 4, "edited_rows");
        Edits edits{};
        edits.count = edited_rows.size(0);
        if (edits.count == 0) return edits;

        const Input scales(context, 7, "scales");
        const Index num_choices = scales.size(0);
        edits.width = width;
        edits.edited_rows = read_rows(edited_rows, edits.count, num_rows);
        edits.source_rows = read_rows(Input(context, 5, "source_rows"), edits.count, num_rows);
        edits.choices = read_rows(Input(context, 6, "choices"), edits.count, num_choices);
        edits.scales = scales.data<float>({num_choices, width});
        edits.shifts = Input(context, 8, "shifts").data<float>({num_choices, width});
        return edits;
    }

    float epsilon_;
};

}  // namespace t5serve
