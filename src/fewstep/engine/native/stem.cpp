// A first block, whose 3×3 convolution has few inputs and whose output is the largest tensor of the net. That output is
// never stored: BatchNorm is folded into the weights, and each window is pooled while it is in registers.
#include <type_traits>

#include "pooling.h"

namespace stem {

constexpr int GROUP = REGISTERS / 16;  // vectors of channels at once

struct Shape {
    i64 images, inputs, height, width, padding;

    i64 taps() const { return 9 * inputs; }
    i64 row() const { return width + 2 * padding; }
    i64 plane() const { return (height + 2 * padding) * row(); }
    i64 down() const { return height + 2 * padding - 2; }
    i64 across() const { return row() - 2; }

    // A channels-last image as padded planes. Three rows and a vector may be read on either side of them.
    template <class T> const T* planes(const real* x, i64 image) const {
        const i64 margin = 3 * row() + WIDTH<T>;
        T* to = scratch<T, 5>(inputs * plane() + 2 * margin) + margin;
        std::fill_n(to - margin, inputs * plane() + 2 * margin, 0);
        for (i64 input = 0; input < inputs; input++)
            for (i64 y = 0; y < height; y++) {
                const real* from = x + (image * height + y) * width * inputs + input;
                T* line = to + input * plane() + (y + padding) * row() + padding;
                with_inputs([&](auto step) {
                    for (i64 column = 0; column < width; column++) line[column] = from[column * step];
                });
            }
        return to;
    }

    // Each pixel of those planes with the one below it, so that a square of four pixels is contiguous.
    const real* pairs(const real* x, i64 image) const {
        const real* __restrict from = planes<real>(x, image);
        real* __restrict to = scratch<real, 6>(2 * inputs * plane() + W);
        for (i64 i = 0, count = inputs * plane(), below = row(); i < count; i++)
            to[2 * i] = from[i], to[2 * i + 1] = from[i + below];
        return to;
    }

    // A loop is vectorised only if its stride is a constant.
    template <class Body> INLINE void with_inputs(Body body) const {
        if (inputs == 1) body(std::integral_constant<int, 1>());
        else if (inputs == 3) body(std::integral_constant<int, 3>());
        else body(inputs);
    }
};

// In each lane, one of four values.
INLINE vec one_of(const real* four, mask index) {
#ifndef __clang__
    if constexpr (W >= 4) return __builtin_shuffle(load(four), index);
#endif
    return index < 2 ? (index == 0 ? four[0] + vec{} : four[1]) : (index == 2 ? four[2] + vec{} : four[3]);
}

template <bool CHOOSING>
void forward(Shape shape, const real* x, const real* weight, const real* bias, stored* y, uint8_t* choices, i64 outputs,
             real slope, i64 threads) {
    const i64 length = padded(outputs, GROUP * W), rows = shape.down() / 2, columns = shape.across() / 2;
    const i64 row = shape.row(), plane = shape.plane(), inputs = shape.inputs;
    real* taps = scratch<real, 2>(shape.taps() * length);
    transpose(weight, outputs, shape.taps(), shape.taps(), taps, length);
    share(shape.images, std::min(threads, shape.images), [=](i64, i64 first, i64 end) {
        for (i64 image = first; image < end; image++) {
            const real* planes = shape.planes<real>(x, image);
            for (i64 top = 0, at = image * rows * columns * outputs; top < rows; top++)
                for (i64 left = 0; left < columns; left++, at += outputs)
                    for (i64 c = 0; c < outputs; c += GROUP * W) {
                        vec sums[GROUP][4];
                        UNROLL for (int v = 0; v < GROUP; v++)
                            UNROLL for (int i = 0; i < 4; i++) sums[v][i] = load(bias + c + v * W, outputs - c - v * W);
                        for (i64 input = 0; input < inputs; input++) {
                            const real* corner = planes + input * plane + 2 * top * row + 2 * left;
                            UNROLL for (int tap = 0; tap < 9; tap++)
                                UNROLL for (int v = 0; v < GROUP; v++) {
                                    vec w = load(taps + (input * 9 + tap) * length + c + v * W);
                                    UNROLL for (int i = 0; i < 4; i++)
                                        sums[v][i] += w * corner[(tap / 3 + i / 2) * row + tap % 3 + i % 2];
                                }
                        }
                        UNROLL for (int v = 0; v < GROUP; v++) {
                            i64 to = at + c + v * W, rest = outputs - c - v * W;
                            vec best;
                            Choice choice =
                                CHOOSING ? Choice::among(sums[v], best) : Choice::recall(choices + to, rest);
                            if (CHOOSING) choice.save(choices + to, rest);
                            store(y + to, choice.activate(CHOOSING ? best : choice.pick(sums[v]), slope), rest);
                        }
                    }
        }
    });
}

}  // namespace stem

#define SHAPE i64 images, i64 inputs, i64 height, i64 width, i64 padding

// With `choosing` it fills `choices`. Otherwise it follows them, and is linear in the weight and the bias.
KERNEL stem_forward(const real* x, const real* weight, const real* bias, stored* y, uint8_t* choices, SHAPE,
                    i64 outputs, double slope, i64 choosing, i64 threads) {
    auto run = choosing ? stem::forward<true> : stem::forward<false>;
    run({images, inputs, height, width, padding}, x, weight, bias, y, choices, outputs, slope, threads);
}

// The transpose of that linear map.
KERNEL stem_backward(const real* x, const stored* upstream, const uint8_t* choices, real* dweight, real* dbias, SHAPE,
                     i64 outputs, double slope, i64 threads) {
    using namespace stem;
    const Shape shape{images, inputs, height, width, padding};
    const i64 length = padded(outputs, GROUP * W), rows = shape.down() / 2, columns = shape.across() / 2, row = shape.row();
    const i64 each = (shape.taps() + 1) * length;  // the bias is last
    real* parts = scratch<real, 2>(images * each);
    share(images, std::min(threads, images), [=](i64, i64 first, i64 end) {
        for (i64 image = first; image < end; image++) {
            const real* pairs = shape.pairs(x, image);
            real* part = parts + image * each;
            std::fill_n(part, each, 0);
            for (i64 top = 0; top < rows; top++)
                for (i64 c = 0; c < outputs; c += GROUP * W)
                    for (i64 input = 0; input < inputs; input++) {
                        vec sums[GROUP][10] = {};
                        const real* corner = pairs + 2 * (input * shape.plane() + 2 * top * row);
                        i64 at = (image * rows + top) * columns * outputs + c;
                        for (i64 left = 0; left < columns; left++, corner += 4, at += outputs)
                            UNROLL for (int v = 0; v < GROUP; v++) {
                                const i64 from = at + v * W, rest = outputs - c - v * W;
                                Choice choice = Choice::recall(choices + from, rest);
                                vec winner = choice.activate(load(upstream + from, rest), slope);
                                mask index = (choice.code & 1) << 1 | (choice.code >> 1 & 1);
                                sums[v][9] += winner;
                                UNROLL for (int tap = 0; tap < 9; tap++)
                                    sums[v][tap] += winner * one_of(corner + 2 * (tap / 3 * row + tap % 3), index);
                            }
                        UNROLL for (int v = 0; v < GROUP; v++) {
                            real *to = part + input * 9 * length + c + v * W, *last = part + each - length + c + v * W;
                            UNROLL for (int tap = 0; tap < 9; tap++)
                                store(to + tap * length, load(to + tap * length) + sums[v][tap]);
                            if (input == 0) store(last, load(last) + sums[v][9]);
                        }
                    }
        }
    });
    std::vector<double> totals(each);
    for (i64 image = 0; image < images; image++)
        for (i64 i = 0; i < each; i++) totals[i] += parts[image * each + i];
    for (i64 c = 0; c < outputs; c++) {
        for (i64 tap = 0; tap < shape.taps(); tap++) dweight[c * shape.taps() + tap] = totals[tap * length + c];
        dbias[c] = totals[each - length + c];
    }
}

// The mean and the covariance of all 3×3 patches. Those of any filter's output follow from them.
//
// The product of two taps depends on their inputs and on their distance, which is one of 25. The taps themselves only
// decide which rows and columns at the edge are left out. So the products are added up by column and by band of rows.
KERNEL patch_moments(const real* x, double* mean, double* covariance, SHAPE, i64 threads) {
    using wide = Vec<double>;
    constexpr int N = WIDTH<double>, SUMS = 26;  // the last is the sum of the pixels themselves
    const stem::Shape shape{images, inputs, height, width, padding};
    const i64 taps = shape.taps(), row = shape.row(), down = shape.down(), plane = shape.plane(), length = padded(row, N);
    i64 edges[] = {0, 1, 2, down, down + 1, down + 2};  // of the five bands
    std::sort(edges, edges + 6);
    const auto place = [=](i64 a, i64 b, i64 band) { return ((a * (a + 1) / 2 + b) * 5 + band) * SUMS * length; };
    const i64 each = place(inputs, 0, 0), parts = std::min(threads, images);
    double* totals = scratch<double, 7>(parts * each);
    share(images, parts, [&](i64 part, i64 first, i64 end) {
        std::fill_n(totals + part * each, each, 0);
        for (i64 image = first; image < end; image++) {
            const double* planes = shape.planes<double>(x, image);
            for (i64 a = 0; a < inputs; a++)
                for (i64 b = 0; b <= a; b++)
                    for (i64 band = 0; band < 5; band++)
                        for (i64 left = 0; left < row; left += N) {
                            wide sums[SUMS] = {};
                            for (i64 y = edges[band]; y < edges[band + 1]; y++) {
                                const double* corner = planes + b * plane + (y - 2) * row + left - 2;
                                wide value = load(planes + a * plane + y * row + left);
                                UNROLL for (int i = 0; i < 5; i++)
                                    UNROLL for (int j = 0; j < 5; j++) sums[5 * i + j] += value * load(corner + i * row + j);
                                sums[25] += value;
                            }
                            double* to = totals + part * each + place(a, b, band) + left * SUMS;
                            _Pragma("GCC unroll 26") for (int i = 0; i < SUMS; i++)
                                store(to + i * N, load(to + i * N) + sums[i]);
                        }
        }
    });
    for (i64 part = 1; part < parts; part++)
        for (i64 i = 0; i < each; i += N) store(totals + i, load(totals + i) + load(totals + part * each + i));
    wide lanes;
    for (int i = 0; i < N; i++) lanes[i] = i;
    const auto average = [&](i64 tap, i64 b, i64 sum) {
        const i64 top = tap % 9 / 3, first = tap % 3, end = first + shape.across();
        wide total{};
        for (i64 band = 0; band < 5; band++)
            for (i64 left = 0; edges[band] >= top && edges[band + 1] <= top + down && left < row; left += N) {
                wide values = load(totals + place(tap / 9, b, band) + left * SUMS + sum * N);
                total += (lanes >= double(first - left)) & (lanes < double(end - left)) ? values : wide{};
            }
        for (int i = 1; i < N; i++) total[0] += total[i];
        return total[0] / (double(images) * down * shape.across());
    };
    for (i64 i = 0; i < taps; i++) {
        mean[i] = average(i, 0, 25);
        for (i64 j = 0; j <= i; j++) {
            i64 distance = (j % 9 / 3 - i % 9 / 3 + 2) * 5 + j % 3 - i % 3 + 2;
            covariance[i * taps + j] = covariance[j * taps + i] = average(i, j / 9, distance) - mean[i] * mean[j];
        }
    }
}
