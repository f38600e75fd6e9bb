// Prints the FLOP/s of one core that does nothing but fused multiply-adds on registers.
#include <chrono>
#include <cstdio>

#include "vectors.h"

int main(int argument_count, char**) {
    using t5serve::Floats;
    constexpr int kNumSums = 12;  // enough to hide each one's latency
    constexpr int kNumSteps = 500'000'000;
    const Floats unknown = t5serve::broadcast(0.5F / static_cast<float>(argument_count));
    Floats sums[kNumSums];
    _Pragma("GCC unroll 12") for (int i = 0; i < kNumSums; i++) sums[i] = unknown * static_cast<float>(i);

    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < kNumSteps; step++) {
        _Pragma("GCC unroll 12") for (int i = 0; i < kNumSums; i++) sums[i] = sums[i] * unknown + unknown;
    }
    Floats total{};
    _Pragma("GCC unroll 12") for (int i = 0; i < kNumSums; i++) total += sums[i];
    const volatile float result = t5serve::sum_lanes(total);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    std::printf("%f\n", 2.0 * kNumSteps * kNumSums * t5serve::kLanes / seconds.count());
    return result > 0 ? 0 : 1;
}
