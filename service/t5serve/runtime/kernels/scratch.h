// Working memory that a thread keeps from one layer to the next, since fresh pages cost more than the work in them.
#pragma once

#include <cstddef>
#include <memory>

namespace t5serve {

constexpr std::size_t kMostKeptBytes = std::size_t{32} << 20;  // enough for a usual batch of the widest T5

template <class Element>
class Scratch {
   public:
    // Room for `count` elements. Its content is undefined.
    Element* reserve(std::size_t count) {
        if (count > count_) {
            release();
            elements_.reset(new Element[count]);
            count_ = count;
        }
        return elements_.get();
    }

    void release_if_large() {
        if (count_ * sizeof(Element) > kMostKeptBytes) release();
    }

   private:
    void release() {
        elements_.reset();
        count_ = 0;
    }

    std::unique_ptr<Element[]> elements_;
    std::size_t count_ = 0;
};

}  // namespace t5serve
