// Max-pool followed by a leaky ReLU, for one window. A slope of 0 is ReLU, and one of 1 is no activation.
#pragma once
#include "vectors.h"

// Which value of the window won, and whether it was positive: all that a derivative needs. It fits in a byte.
struct Choice {
    mask code;

    // Of equal values the first wins, and a NaN always does, as in PyTorch.
    template <int COUNT> static INLINE Choice among(const vec (&values)[COUNT], vec& best) {
        mask place{};
        best = values[0];
        UNROLL for (int i = 1; i < COUNT; i++) {
            mask better = (values[i] > best) | (values[i] != values[i]);
            best = better ? values[i] : best, place = better ? mask{} + i : place;
        }
        return {best > 0 ? place : place + 4};
    }
    INLINE vec activate(vec value, real slope) const { return code < 4 ? value : value * slope; }
    INLINE vec at(int place, vec value) const { return (code & 3) == place ? value : vec{}; }
    template <int COUNT> INLINE vec pick(const vec (&values)[COUNT]) const {
        vec picked = values[0];
        UNROLL for (int i = 1; i < COUNT; i++) picked = (code & 3) == i ? values[i] : picked;
        return picked;
    }

    // Halving the lanes' size one step at a time is what compilers turn into vector instructions.
    INLINE void save(uint8_t* to, i64 left) const {
        auto narrow = __builtin_convertvector(__builtin_convertvector(code, Beside<int32_t>), Beside<uint16_t>);
        put(to, __builtin_convertvector(narrow, Beside<uint8_t>), left);
    }
    static INLINE Choice recall(const uint8_t* from, i64 left) {
        auto narrow = __builtin_convertvector(fetch<Beside<uint8_t>>(from, left), Beside<uint16_t>);
        return {__builtin_convertvector(__builtin_convertvector(narrow, Beside<int32_t>), mask)};
    }
};
