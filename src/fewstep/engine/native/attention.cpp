// softmax(scale·Q Kᵀ) V for each head, in float32 and for prediction only. A block of scores never leaves the cache.
#include "vectors.h"

// eˣ for x ≤ 0, as 2ⁿ·eʳ with |r| ≤ ln(2)/2, and 0 where that would be under 1e-30.
static INLINE vec exponential(vec x) {
    constexpr real ROUNDING = 12582912, LOG2_HIGH = 0.693359375, LOG2_LOW = -2.12194440e-4;  // 1.5·2²³, and ln(2) in two
    const vec shifted = x * real(1.44269504) + ROUNDING, n = shifted - ROUNDING, r = x - n * LOG2_HIGH - n * LOG2_LOW;
    vec series = vec{} + 1;
    UNROLL for (int term = 7; term > 0; term--) series = 1 + series * (r * (real(1) / term));
    return x < -69 ? vec{} : series * vec((mask(shifted) + 127) << 23);
}

// Leaves the numerators in `scores`, and returns 1 over their sum. A row that attends to nothing gives 0.
static INLINE real softmax(real* scores, i64 count, const bool* attended, real scale) {
    constexpr real NONE = -std::numeric_limits<real>::infinity();
    const i64 length = padded(count);
    std::fill(scores + count, scores + length, NONE);
    for (i64 j = 0; attended && j < count; j++) scores[j] = attended[j] ? scores[j] : NONE;
    vec largest = vec{} + std::numeric_limits<real>::lowest(), total{};
    for (i64 j = 0; j < length; j += W) largest = load(scores + j) > largest ? load(scores + j) : largest;
    const real top = across<real>(largest, [](vec a, vec b) { return a > b ? a : b; });
    for (i64 j = 0; j < length; j += W) {
        vec weights = exponential((load(scores + j) - top) * scale);
        store(scores + j, weights), total += weights;
    }
    const real sum = across<real>(total, [](vec a, vec b) { return a + b; });
    return sum == 0 ? 0 : 1 / sum;
}

// The tensors are (batch, tokens, heads, width), and `attended` is (batch, queries, keys) or null.
KERNEL attend(const real* q, const real* k, const real* v, const bool* attended, real* out, i64 batch, i64 queries,
              i64 keys, i64 heads, i64 width, double scale, i64 threads) {
    constexpr i64 BLOCK = 24;
    const i64 token = heads * width, length = padded(keys), wide = padded(width);
    share(batch * heads, std::min(threads, batch * heads), [=](i64, i64 first, i64 end) {
        real *turned = scratch<real, 0>(width * length), *values = scratch<real, 1>(keys * wide);
        real *scores = scratch<real, 2>(BLOCK * length), *mixed = scratch<real, 3>(BLOCK * wide), factors[BLOCK];
        for (i64 item = first; item < end; item++) {
            const i64 example = item / heads, head = item % heads * width, start = example * keys * token + head;
            transpose(k + start, keys, width, token, turned, length);
            for (i64 j = 0; j < keys; j++)
                for (i64 c = 0; c < width; c += W) store(values + j * wide + c, load(v + start + j * token + c, width - c));
            for (i64 top = 0; top < queries; top += BLOCK) {
                const i64 rows = std::min(BLOCK, queries - top), row = example * queries + top;
                Product<real>{q + row * token + head, token, 1, turned, length, scores, length}.run(rows, width, length);
                for (i64 i = 0; i < rows; i++)
                    factors[i] = softmax(scores + i * length, keys, attended ? attended + (row + i) * keys : nullptr, scale);
                Product<real>{scores, length, 1, values, wide, mixed, wide}.run(rows, keys, wide);
                for (i64 i = 0; i < rows; i++)
                    for (i64 c = 0; c < width; c += W)
                        store(out + (row + i) * token + head + c, load(mixed + i * wide + c) * factors[i], width - c);
            }
        }
    });
}
