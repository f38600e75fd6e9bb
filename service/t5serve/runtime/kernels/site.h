// A site's edits, made in place. `edit_and_take_rows` in the exporter's model/packed.py is the definition.
#pragma once

#include <algorithm>
#include <vector>

#include "vectors.h"

namespace t5serve {

struct Edits {
    Index count;
    Index width;
    const Index* edited_rows;  // [count]
    const Index* source_rows;  // [count]
    const Index* choices;      // [count], rows of the next two
    const float* scales;       // [any number, width]
    const float* shifts;
};

inline void apply(const Edits edits, float* const tensor) {
    // One edit's source may be another's edited row, so all are read before any is written.
    std::vector<float> results(edits.count * edits.width);
    for (Index edit = 0; edit < edits.count; edit++) {
        const float* const source = tensor + edits.source_rows[edit] * edits.width;
        const float* const scales = edits.scales + edits.choices[edit] * edits.width;
        const float* const shifts = edits.shifts + edits.choices[edit] * edits.width;
        for (Index column = 0; column < edits.width; column++) {
            results[edit * edits.width + column] = source[column] * scales[column] + shifts[column];
        }
    }
    for (Index edit = 0; edit < edits.count; edit++) {
        std::copy_n(&results[edit * edits.width], edits.width, tensor + edits.edited_rows[edit] * edits.width);
    }
}

}  // namespace t5serve
