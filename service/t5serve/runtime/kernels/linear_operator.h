// The operator `Linear`: it checks its inputs, and hands them to the kernel for their type.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "custom_op.h"
#include "linear.h"
#include "linear_int8.h"
#include "linear_pads.h"
#include "norm.h"

namespace t5serve {

class LinearOperator {
   public:
    static constexpr const char* kName = "Linear";
    static constexpr ort::ElementType kInputTypes[] = {kFloat, ort::kAnyType, kFloat, kFloat, kFloat, kFloat,
                                                       kFloat, kFloat,        kInt64, kInt64, kInt64};
    static constexpr std::size_t kMostOutputs = 2;  // the result, and its norm
    static constexpr std::array<int, 0> kInPlace{};

    static bool is_required(std::size_t input) { return input < 2; }

    explicit LinearOperator(const ort::KernelInfo* info)
        : width_(integer_attribute(info, "width")), may_round_inputs_(integer_attribute(info, "may_round_inputs")) {
        const Index activation = integer_attribute(info, "activation");
        require(0 <= activation && activation <= static_cast<Index>(Activation::kSilu), "activation is unknown");
        require(0 < width_ && width_ <= INT32_MAX, "width is out of range");
        activation_ = static_cast<Activation>(activation);
        pad_tolerance_ = float_attribute(info, "pad_tolerance");
        has_norm_ = count_outputs(info) == 2;
        if (has_norm_) epsilon_ = float_attribute(info, "epsilon");
    }

    void compute(ort::KernelContext* context, const Threads& threads) const {
        const Input panels(context, 1, "panels");
        switch (panels.type()) {
            case kFloat:
                return compute_with<float>(context, panels, threads);
            case ort::kBFloat16:
#ifdef __AVX512BF16__
                if (may_round_inputs_ && panels.size(1) % 2 == 0)
                    return compute_with<PairedBFloat16>(context, panels, threads);
#endif
                return compute_with<BFloat16>(context, panels, threads);
            case ort::kFloat16:
                return compute_with<Float16>(context, panels, threads);
            case ort::kInt8:
                return compute_with<std::int8_t>(context, panels, threads);
            default:
                throw std::invalid_argument("panels has the wrong type");
        }
    }

   private:
    template <class Weight>
    void compute_with(ort::KernelContext* context, const Input& panels, const Threads& threads) const {
        const Input inputs(context, 0, "inputs");
        const Index num_panels = divide_up(width_, kColumnMultiple) * kColumnMultiple / kPanelWidth;
        const Index num_rows = inputs.size(0);
        Linear<Weight> layer{};
        layer.num_rows = count_live_rows(context, 8, num_rows);
        layer.depth = inputs.size(1);
        layer.num_columns = width_;
        layer.inputs = inputs.data<float>({num_rows, layer.depth});
        layer.bias = Input(context, 4, "bias").data<float>({width_});
        layer.gate = Input(context, 5, "gate").data<float>({num_rows, width_});
        layer.residual = Input(context, 6, "residual").data<float>({num_rows, width_});
        layer.activation = activation_;
        layer.outputs = make_output(context, 0, num_rows, width_);
        if (const Input columns(context, 9, "read_columns"); !columns.is_absent()) {
            layer.num_read_columns = columns.size(0);
            layer.read_columns = columns.data<Index>({kAnySize});
            require_within(layer.read_columns, layer.num_read_columns, 0, width_ - 1, "a column is out of range");
        }
        if constexpr (sizeof(Weight) == 1) {
            const Index num_parts = divide_up(layer.depth, kScaleDepth);
            layer.panels = panels.data<Weight>({num_panels, num_parts, kScaleDepth / 4, kPanelWidth, 4});
            layer.scales = Input(context, 2, "scales").data<float>({num_panels, num_parts, 1, kPanelWidth, 1});
            layer.smoothing = Input(context, 3, "smoothing").data<float>({num_parts * kScaleDepth});
            require(layer.scales != nullptr && layer.smoothing != nullptr, "int8 panels need scales and smoothing");
        } else {
            layer.panels = panels.data<Weight>({num_panels, layer.depth, kPanelWidth});
        }
        if (const std::vector<PadRange> ranges = read_pad_ranges(context, num_rows, layer.num_rows); ranges.empty()) {
            run(layer, threads);
        } else {
            run_with_pads(layer, ranges, pad_tolerance_, threads);
        }
        if (!has_norm_) return;

        const auto* weight = Input(context, 7, "norm_weight").data<float>({width_});
        require(weight != nullptr, "a norm needs its weight");
        float* const normed = make_output(context, 1, num_rows, width_);
        run(Norm{layer.num_rows, width_, epsilon_, layer.outputs, weight, normed}, threads);
    }

    // The ranges of the texts that are live in this layer.
    static std::vector<PadRange> read_pad_ranges(ort::KernelContext* context, Index num_rows, Index num_live_rows) {
        const Input input(context, 10, "pad_ranges");
        if (input.is_absent() || input.size(0) == 0) return {};
        const auto* bounds = input.data<Index>({kAnySize, 2});
        const Index num_bounds = 2 * input.size(0);
        require_within(bounds, num_bounds, 0, num_rows, "pad_ranges is out of range");
        require(std::is_sorted(bounds, bounds + num_bounds), "pad_ranges is out of order");
        std::vector<PadRange> ranges;
        for (Index index = 0; index < num_bounds; index += 2) {
            if (bounds[index + 1] <= num_live_rows) ranges.push_back({bounds[index], bounds[index + 1]});
        }
        return ranges;
    }

    Index width_;
    [[maybe_unused]] bool may_round_inputs_;  // to bfloat16. Not in an fp32 bundle, whatever its weights' type.
    Activation activation_;
    float pad_tolerance_;
    bool has_norm_;
    float epsilon_ = 0;
};

}  // namespace t5serve
