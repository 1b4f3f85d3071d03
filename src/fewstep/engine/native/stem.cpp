// A first block, whose 3×3 convolution has few inputs and whose output is the largest tensor of the net. That output is
// never stored: BatchNorm is folded into the weights, and each window is pooled while it is in registers.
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

    // A channels-last image as padded planes, with a vector to spare.
    template <class T> const T* planes(const real* x, i64 image) const {
        T* to = scratch<T, 5>(inputs * plane() + WIDTH<T>);
        std::fill_n(to, inputs * plane() + WIDTH<T>, 0);
        for (i64 input = 0; input < inputs; input++)
            for (i64 y = 0; y < height; y++) {
                const real* from = x + (image * height + y) * width * inputs + input;
                T* line = to + input * plane() + (y + padding) * row() + padding;
                for (i64 column = 0; column < width; column++) line[column] = from[column * inputs];
            }
        return to;
    }
};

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
    const stem::Shape shape{images, inputs, height, width, padding};
    const i64 length = padded(outputs), rows = shape.down() / 2, columns = shape.across() / 2, row = shape.row();
    const i64 each = (shape.taps() + 1) * length;  // the bias is last
    real* parts = scratch<real, 2>(images * each);
    share(images, std::min(threads, images), [=](i64, i64 first, i64 end) {
        for (i64 image = first; image < end; image++) {
            const real* planes = shape.planes<real>(x, image);
            real* part = parts + image * each;
            std::fill_n(part, each, 0);
            for (i64 top = 0; top < rows; top++)
                for (i64 c = 0; c < outputs; c += W)
                    for (i64 input = 0; input < inputs; input++) {
                        vec sums[9] = {}, total{};
                        const real* corner = planes + input * shape.plane() + 2 * top * row;
                        i64 at = (image * rows + top) * columns * outputs + c;
                        for (i64 left = 0; left < columns; left++, corner += 2, at += outputs) {
                            Choice choice = Choice::recall(choices + at, outputs - c);
                            vec winner = choice.activate(load(upstream + at, outputs - c), slope);
                            total += winner;
                            UNROLL for (int i = 0; i < 4; i++) {
                                vec g = choice.at(i, winner);
                                UNROLL for (int tap = 0; tap < 9; tap++)
                                    sums[tap] += g * corner[(tap / 3 + i / 2) * row + tap % 3 + i % 2];
                            }
                        }
                        real *to = part + input * 9 * length + c, *last = part + each - length + c;
                        UNROLL for (int tap = 0; tap < 9; tap++)
                            store(to + tap * length, load(to + tap * length) + sums[tap]);
                        if (input == 0) store(last, load(last) + total);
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
KERNEL patch_moments(const real* x, double* mean, double* covariance, SHAPE, i64 threads) {
    using wide = Vec<double>;
    constexpr int N = WIDTH<double>;
    const stem::Shape shape{images, inputs, height, width, padding};
    const i64 taps = shape.taps(), row = shape.row(), each = taps * (taps + 1), parts = std::min(threads, images);
    std::vector<double> totals(parts * each);
    share(images, parts, [&](i64 part, i64 first, i64 end) {
        const i64 down = shape.down(), across = shape.across(), plane = shape.plane();
        wide lanes;
        for (int i = 0; i < N; i++) lanes[i] = i;
        std::vector<wide> kept(each);
        for (i64 image = first; image < end; image++) {
            const double* planes = shape.planes<double>(x, image);
            for (i64 tap = 0; tap < taps; tap++)
                for (i64 other = 0; other <= tap / 9; other++) {
                    wide sums[9] = {}, total{};
                    for (i64 y = 0; y < down; y++)
                        for (i64 left = 0; left < across; left += N) {
                            const double* corner = planes + y * row + left;
                            wide value = load(corner + tap / 9 * plane + tap % 9 / 3 * row + tap % 3);
                            value = lanes < double(across - left) ? value : wide{};
                            total += value;
                            UNROLL for (int i = 0; i < 9; i++)
                                sums[i] += value * load(corner + other * plane + i / 3 * row + i % 3);
                        }
                    UNROLL for (int i = 0; i < 9; i++) kept[tap * taps + other * 9 + i] += sums[i];
                    if (other == 0) kept[taps * taps + tap] += total;
                }
        }
        for (i64 i = 0; i < each; i++)
            for (int lane = 0; lane < N; lane++) totals[part * each + i] += kept[i][lane];
    });
    for (i64 i = each; i < parts * each; i++) totals[i % each] += totals[i];
    double count = double(images) * shape.down() * shape.across();
    for (i64 i = 0; i < taps; i++) {
        mean[i] = totals[taps * taps + i] / count;
        for (i64 j = 0; j <= i; j++)
            covariance[i * taps + j] = covariance[j * taps + i] = totals[i * taps + j] / count - mean[i] * mean[j];
    }
}
