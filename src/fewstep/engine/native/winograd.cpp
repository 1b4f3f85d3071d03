// 3×3 convolution of channels-last images, and its two gradients, by Winograd's F(4×4, 3×3) (Lavin and Gray 2016):
//
//     Y = Aᵀ [(G w Gᵀ) ∘ (Bᵀ X B)] A
//
// A tile of 4×4 outputs takes 36 multiplications for each pair of channels, where the definition takes 144.
#include "vectors.h"

namespace winograd {

// Polynomials are evaluated at 0, ±P, ±Q and ∞. These round less than the usual ±1 and ±2.
constexpr real P = 0.625, Q = 1.5, PP = P * P, QQ = Q * Q;
constexpr real AT_0 = 1 / (PP * QQ), AT_P = 1 / (2 * PP * (PP - QQ)), AT_Q = 1 / (2 * QQ * (QQ - PP));

INLINE void pair(vec* to, vec even, real point, vec odd) { to[0] = even + point * odd, to[1] = even - point * odd; }

struct Bt {
    static constexpr int IN = 6, OUT = 6;
    static INLINE void apply(const vec* d, vec* t) {
        t[0] = PP * QQ * d[0] + (d[4] - (PP + QQ) * d[2]);
        pair(t + 1, d[4] - QQ * d[2], P, d[3] - QQ * d[1]);
        pair(t + 3, d[4] - PP * d[2], Q, d[3] - PP * d[1]);
        t[5] = PP * QQ * d[1] + (d[5] - (PP + QQ) * d[3]);
    }
};
struct G {
    static constexpr int IN = 3, OUT = 6;
    static INLINE void apply(const vec* w, vec* t) {
        t[0] = AT_0 * w[0];
        pair(t + 1, AT_P * (w[0] + PP * w[2]), AT_P * P, w[1]);
        pair(t + 3, AT_Q * (w[0] + QQ * w[2]), AT_Q * Q, w[1]);
        t[5] = w[2];
    }
};
struct Gt {
    static constexpr int IN = 6, OUT = 3;
    static INLINE void apply(const vec* t, vec* w) {
        vec p = AT_P * (t[1] + t[2]), q = AT_Q * (t[3] + t[4]);
        w[0] = AT_0 * t[0] + p + q;
        w[1] = AT_P * P * (t[1] - t[2]) + AT_Q * Q * (t[3] - t[4]);
        w[2] = PP * p + QQ * q + t[5];
    }
};
struct At {
    static constexpr int IN = 6, OUT = 4;
    static INLINE void apply(const vec* t, vec* y) {
        vec even_p = t[1] + t[2], odd_p = t[1] - t[2], even_q = t[3] + t[4], odd_q = t[3] - t[4];
        y[0] = t[0] + even_p + even_q;
        y[1] = P * odd_p + Q * odd_q;
        y[2] = PP * even_p + QQ * even_q;
        y[3] = t[5] + PP * P * odd_p + QQ * Q * odd_q;
    }
};
struct A {
    static constexpr int IN = 4, OUT = 6;
    static INLINE void apply(const vec* y, vec* t) {
        t[0] = y[0];
        pair(t + 1, y[0] + PP * y[2], P, y[1] + PP * y[3]);
        pair(t + 3, y[0] + QQ * y[2], Q, y[1] + QQ * y[3]);
        t[5] = y[3];
    }
};

// M X Mᵀ, where X's entries come from read(i, j) and the result's go to write(i, j, value).
template <class M, class Read, class Write> INLINE void both_sides(Read read, Write write) {
    vec half[M::OUT][M::IN], in[M::IN], out[M::OUT];
    UNROLL for (int j = 0; j < M::IN; j++) {
        UNROLL for (int i = 0; i < M::IN; i++) in[i] = read(i, j);
        M::apply(in, out);
        UNROLL for (int i = 0; i < M::OUT; i++) half[i][j] = out[i];
    }
    UNROLL for (int i = 0; i < M::OUT; i++) {
        M::apply(half[i], out);
        UNROLL for (int j = 0; j < M::OUT; j++) write(i, j, out[j]);
    }
}

// 36 matrices, one for each place in a tile. One spare vector between them spreads them over the cache's sets.
struct Planes {
    real* values;
    i64 row, plane;
    template <int SLOT> static Planes make(i64 rows, i64 columns) {
        i64 plane = rows * padded(columns) + W;
        return {scratch<real, SLOT>(36 * plane), padded(columns), plane};
    }
    INLINE real* at(i64 place, i64 index = 0, i64 column = 0) const {
        return values + place * plane + index * row + column;
    }
};

struct Images {
    real* values;
    i64 height, width, channels;
};

struct Tiles {
    i64 down, across, count;
    Tiles(i64 images, const Images& out)
        : down(chunks(out.height, 4)), across(chunks(out.width, 4)), count(images * down * across) {}

    // Where the tile's SIDE×SIDE pixels are, or `outside`.
    template <int SIDE> INLINE void locate(i64 tile, Images x, i64 padding, real* outside, real** pixels) const {
        i64 image = tile / (down * across), top = tile / across % down * 4 - padding,
            left = tile % across * 4 - padding;
        for (i64 i = top; i < top + SIDE; i++)
            for (i64 j = left; j < left + SIDE; j++) {
                bool inside = i >= 0 && i < x.height && j >= 0 && j < x.width;
                *pixels++ = inside ? x.values + ((image * x.height + i) * x.width + j) * x.channels : outside;
            }
    }

    template <class M> void gather(Images x, i64 padding, i64 first, i64 size, Planes to) const {
        real *zeros = scratch<real, 0>(x.channels), *pixels[36];
        for (i64 tile = 0; tile < size; tile++) {
            locate<M::IN>(first + tile, x, padding, zeros, pixels);
            each_vector(x.channels, [&](i64 c, i64 left) {
                both_sides<M>([&](int i, int j) { return load(pixels[i * M::IN + j] + c, left); },
                              [&](int i, int j, vec value) { store(to.at(i * 6 + j, tile, c), value); });
            });
        }
    }

    void scatter(Planes from, i64 first, i64 size, Images y) const {
        real *unused = scratch<real, 1>(y.channels), *pixels[16];
        for (i64 tile = 0; tile < size; tile++) {
            locate<4>(first + tile, y, 0, unused, pixels);
            each_vector(y.channels, [&](i64 c, i64 left) {
                both_sides<At>([&](int i, int j) { return load(from.at(i * 6 + j, tile, c)); },
                               [&](int i, int j, vec value) { store(pixels[i * 4 + j] + c, value, left); });
            });
        }
    }

    template <class Body> static INLINE void each_vector(i64 channels, Body body) {
        i64 c = 0;
        for (; c + W <= channels; c += W) body(c, W);
        if (c < channels) body(c, channels - c);
    }
};

// As many tiles at once as leave room in the cache for the weights, or else enough to pay for fetching those.
i64 block_size(i64 inputs, i64 outputs) { return inputs * outputs <= 4096 ? 18 : 48; }

// G w Gᵀ as (inputs, outputs) matrices. With `backward`, that of the flipped filter from outputs to inputs.
Planes pack(const real* weight, i64 inputs, i64 outputs, bool backward) {
    i64 length = padded(outputs), per_row = 9 * length, per_tap = length, rows = inputs;
    real* taps = scratch<real, 2>(inputs * per_row);
    transpose(weight, outputs, inputs * 9, inputs * 9, taps, length);
    if (backward) {
        real* turned = scratch<real, 3>(per_row * padded(inputs));
        transpose(taps, inputs, per_row, per_row, turned, padded(inputs));
        per_tap = -length * padded(inputs), length = per_row = padded(inputs), rows = outputs;
        taps = turned - 8 * per_tap;
    }
    Planes packed = Planes::make<4>(rows, length);
    for (i64 row = 0; row < rows; row++)
        for (i64 c = 0; c < length; c += W)
            both_sides<G>([&](int i, int j) { return load(taps + row * per_row + (i * 3 + j) * per_tap + c); },
                          [&](int i, int j, vec value) { store(packed.at(i * 6 + j, row, c), value); });
    return packed;
}

void convolve(Images x, const real* weight, bool backward, Images y, i64 images, i64 threads) {
    Tiles tiles(images, y);
    i64 padding = (y.height - x.height + 2) / 2, block = block_size(x.channels, y.channels);
    share(tiles.count, std::min(threads, chunks(tiles.count, block)), [&](i64, i64 first, i64 end) {
        Planes packed =
            backward ? pack(weight, y.channels, x.channels, true) : pack(weight, x.channels, y.channels, false);
        Planes in = Planes::make<5>(block, x.channels), out = Planes::make<6>(block, y.channels);
        for (i64 size; (size = std::min(block, end - first)) > 0; first += size) {
            tiles.gather<Bt>(x, padding, first, size, in);
            for (int place = 0; place < 36; place++)
                Product<real>{in.at(place), in.row, 1, packed.at(place), packed.row, out.at(place), out.row}
                    .run(size, x.channels, out.row);
            tiles.scatter(out, first, size, y);
        }
    });
}

}  // namespace winograd

// `y` is 2 smaller than `x`, as large, or 2 larger, and that gives the padding.
KERNEL convolve(real* x, const real* weight, real* y, i64 images, i64 inputs, i64 height, i64 width, i64 outputs,
                i64 padding, i64 backward, i64 threads) {
    i64 growth = 2 * padding - 2;
    winograd::convolve({x, height, width, inputs}, weight, backward, {y, height + growth, width + growth, outputs},
                       images, threads);
}

KERNEL convolve_to_weight(real* x, real* upstream, real* gradient, i64 images, i64 inputs, i64 height, i64 width,
                          i64 outputs, i64 padding, i64 threads) {
    using namespace winograd;
    Images from{x, height, width, inputs}, to{upstream, height + 2 * padding - 2, width + 2 * padding - 2, outputs};
    Tiles tiles(images, to);
    i64 block = 32, parts = std::min(threads, chunks(tiles.count, block));
    i64 length = padded(outputs), each = inputs * 9 * length;
    real* taps = scratch<real, 2>(parts * each);
    share(tiles.count, parts, [&](i64 part, i64 start, i64 end) {
        Planes sums = Planes::make<4>(inputs, outputs);
        Planes in = Planes::make<5>(block, inputs), out = Planes::make<6>(block, outputs);
        for (i64 first = start, size; (size = std::min(block, end - first)) > 0; first += size) {
            tiles.gather<Bt>(from, padding, first, size, in);
            tiles.gather<A>(to, 0, first, size, out);
            for (int place = 0; place < 36; place++)
                Product<real>{in.at(place), 1, in.row, out.at(place), out.row, sums.at(place), sums.row, first > start}
                    .run(inputs, size, length);
        }
        for (i64 row = 0; row < inputs; row++)
            for (i64 c = 0; c < length; c += W)
                both_sides<Gt>([&](int i, int j) { return load(sums.at(i * 6 + j, row, c)); },
                               [&](int i, int j, vec value) {
                                   store(taps + part * each + (row * 9 + i * 3 + j) * length + c, value);
                               });
    });
    for (i64 part = 1; part < parts; part++)
        for (i64 i = 0; i < each; i += W) store(taps + i, load(taps + i) + load(taps + part * each + i));
    transpose(taps, inputs * 9, outputs, length, gradient, inputs * 9);
}
