// 3×3 convolution of channels-last images, and its two gradients, by Winograd's F(4×4, 3×3) (Lavin and Gray 2016):
//
//     Y = Aᵀ [(G w Gᵀ) ∘ (Bᵀ X B)] A
//
// A tile of 4×4 outputs takes 36 multiplications for each pair of channels, where the definition takes 144. Along
// each side, only the first output needs the first of the 6 places, and only the last needs the last. So a tile at the
// edge that gives 3 outputs leaves one place out, and one that gives its middle 2 leaves out both.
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
        i64 plane = (rows + 1) * padded(columns) + W;  // a tile that leaves a place out still touches its next row
        return {scratch<real, SLOT>(36 * plane), padded(columns), plane};
    }
    INLINE real* at(i64 place, i64 index = 0, i64 column = 0) const {
        return values + place * plane + index * row + column;
    }
};

struct Images {
    real* values;
    i64 height, width, channels, stride = channels;

    Images some(i64 first, i64 most) const { return {values + first, height, width, std::min(most, channels - first), stride}; }
};

enum Place { FIRST, INNER, LAST };  // along one side

// The outputs from `first` to before `end` that a tile gives along one side, and where the tile starts.
struct Span {
    i64 first, end;

    // A side that would end in 4 and 1 outputs ends in 3 and 2.
    Span(i64 index, i64 side) : first(4 * index), end(std::min(first + 4, side)) {
        if (side % 4 == 1 && side > 1) first -= first == side - 1, end -= end == side - 1;
    }
    INLINE i64 start() const { return first - !uses(FIRST); }
    INLINE bool uses(int kind) const { return kind == INNER || end - first > (kind == FIRST ? 2 : 3); }
};

// How many tiles of a block have used each place so far.
struct Counts {
    i64 counts[3][3] = {};

    static constexpr int kind(int place) { return place == 0 ? FIRST : place == 5 ? LAST : INNER; }
    INLINE i64 of(int i, int j) const { return counts[kind(i)][kind(j)]; }
    INLINE i64 of(int place) const { return of(place / 6, place % 6); }
    INLINE void add(Span rows, Span columns) {
        UNROLL for (int i = 0; i < 3; i++)
            UNROLL for (int j = 0; j < 3; j++) counts[i][j] += rows.uses(i) && columns.uses(j);
    }
};

struct Tiles {
    i64 height, width, down, across, count;
    Tiles(i64 images, const Images& out)
        : height(out.height), width(out.width), down(chunks(height, 4)), across(chunks(width, 4)),
          count(images * down * across) {}

    // body(pixels, counts) for each tile of a block. `pixels` says where its 6×6 inputs or its 4×4 outputs are, and
    // has `outside` for those that are not in the image, or that another tile gives.
    template <int SIDE, class Body>
    INLINE Counts each(i64 first, i64 size, Images x, i64 padding, real* outside, Body body) const {
        Counts counts;
        real* pixels[SIDE * SIDE];
        i64 image = first / (down * across), row = first / across % down, column = first % across;
        for (i64 tile = 0; tile < size; tile++) {
            const Span rows(row, height), columns(column, width);
            const i64 top = rows.start() - padding, left = columns.start() - padding;
            real* corner = x.values + ((image * x.height + top) * x.width + left) * x.stride;
            const auto inside = [](i64 at, Span span, i64 side) {
                return SIDE == 6 ? (at >= 0) & (at < side) : (at >= span.first) & (at < span.end);
            };
            UNROLL for (int i = 0; i < SIDE; i++)
                UNROLL for (int j = 0; j < SIDE; j++) {
                    bool found = inside(top + i, rows, x.height) & inside(left + j, columns, x.width);
                    pixels[i * SIDE + j] = found ? corner + (i * x.width + j) * x.stride : outside;
                }
            body(pixels, counts);
            counts.add(rows, columns);
            if (++column == across && (column = 0, ++row == down)) row = 0, image++;
        }
        return counts;
    }

    template <class M> Counts gather(Images x, i64 padding, i64 first, i64 size, Planes to) const {
        return each<M::IN>(first, size, x, padding, scratch<real, 0>(x.channels), [&](real** pixels, Counts used) {
            each_vector(x.channels, [&](i64 c, i64 left) {
                both_sides<M>([&](int i, int j) { return load(pixels[i * M::IN + j] + c, left); },
                              [&](int i, int j, vec value) { store(to.at(i * 6 + j, used.of(i, j), c), value); });
            });
        });
    }

    void scatter(Planes from, i64 first, i64 size, Images y) const {
        each<4>(first, size, y, 0, scratch<real, 1>(y.channels), [&](real** pixels, Counts used) {
            each_vector(y.channels, [&](i64 c, i64 left) {
                both_sides<At>([&](int i, int j) { return load(from.at(i * 6 + j, used.of(i, j), c)); },
                               [&](int i, int j, vec value) { store(pixels[i * 4 + j] + c, value, left); });
            });
        });
    }

    template <class Body> static INLINE void each_vector(i64 channels, Body body) {
        i64 c = 0;
        for (; c + W <= channels; c += W) body(c, W);
        if (c < channels) body(c, channels - c);
    }
};

// Asks memory for the pixels of the next block, a few at a time, while this block is multiplied.
struct Prefetch {
    static constexpr i64 LINE = 64, LARGE = 1 << 21;
    const char* bytes;
    i64 total, tiles, margin, done = 0, step = 0;

    Prefetch(Images x, i64 images, i64 tiles)
        : bytes((const char*)x.values), total(images * x.height * x.width * x.channels * sizeof(real)), tiles(tiles),
          margin(4 * x.width * x.channels * sizeof(real)) {}

    void aim(i64 first, i64 end) {
        done = std::max(done, total / tiles * first);
        step = total < LARGE ? 0 : chunks(std::min(total, total / tiles * end + margin) - done, 36 * LINE);
    }
    INLINE void some() {
        for (i64 i = 0; i < step; i++, done += LINE) __builtin_prefetch(bytes + done, 0, 2);
    }
};

// As many tiles at once as leave room in the cache for the weights, or else enough to pay for fetching those.
i64 block_size(i64 inputs, i64 outputs) { return inputs * outputs <= 4096 ? 18 : 48; }

// G w Gᵀ as (inputs, outputs) matrices. With `backward`, that of the flipped filter from outputs to inputs.
Planes pack(const real* weight, i64 stride, i64 inputs, i64 outputs, bool backward) {
    i64 length = padded(outputs), per_row = 9 * length, per_tap = length, rows = inputs;
    real* taps = scratch<real, 2>(inputs * per_row);
    transpose(weight, outputs, inputs * 9, stride, taps, length);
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

// Gᵀ S G, as (inputs, 9, length) taps.
void unpack(Planes sums, i64 inputs, i64 length, real* taps) {
    for (i64 row = 0; row < inputs; row++)
        for (i64 c = 0; c < length; c += W)
            both_sides<Gt>([&](int i, int j) { return load(sums.at(i * 6 + j, row, c)); },
                           [&](int i, int j, vec value) { store(taps + (row * 9 + i * 3 + j) * length + c, value); });
}

void convolve(Images x, const real* weight, bool backward, Images y, i64 images, i64 threads) {
    Tiles tiles(images, y);
    i64 padding = (y.height - x.height + 2) / 2, block = block_size(x.channels, y.channels);
    share(tiles.count, std::min(threads, chunks(tiles.count, block)), [&](i64, i64 first, i64 end) {
        Planes packed = backward ? pack(weight, 9 * y.channels, y.channels, x.channels, true)
                                 : pack(weight, 9 * x.channels, x.channels, y.channels, false);
        Planes in = Planes::make<5>(block, x.channels), out = Planes::make<6>(block, y.channels);
        Prefetch inputs(x, images, tiles.count), outputs(y, images, tiles.count);
        for (i64 size; (size = std::min(block, end - first)) > 0; first += size) {
            inputs.aim(first + size, first + 2 * size), outputs.aim(first, first + size);
            Counts used = tiles.gather<Bt>(x, padding, first, size, in);
            for (int place = 0; place < 36; place++, inputs.some(), outputs.some())
                Product<real>{in.at(place), in.row, 1, packed.at(place), packed.row, out.at(place), out.row}
                    .run(used.of(place), x.channels, out.row);
            tiles.scatter(out, first, size, y);
        }
    });
}

// A wide layer's transformed weights do not fit in any cache. So its channels are taken in panels, and the weights
// between two panels are transformed when they are needed.
namespace wide {

constexpr i64 CHANNELS = 256, PANEL = 64, BLOCK = 64, BLOCKS = 4;

// The transformed tiles from `first` on, in at most BLOCKS blocks, for each panel of channels.
struct Gathered {
    static constexpr i64 PLANE = (BLOCK + 1) * PANEL + W;
    real* values;
    i64 panels, blocks, size;
    Counts used[BLOCKS];

    template <class M, int SLOT>
    static Gathered of(const Tiles& tiles, Images x, i64 padding, i64 first, i64 threads) {
        const i64 count = std::min(BLOCKS * BLOCK, tiles.count - first), blocks = chunks(count, BLOCK);
        const i64 panels = chunks(x.channels, PANEL), items = blocks * panels, size = chunks(count, blocks);
        Gathered all{scratch<real, SLOT>(items * 36 * PLANE), panels, blocks, size};
        share(items, std::min(threads, items), [&](i64, i64 item, i64 end) {
            for (; item < end; item++) {
                const i64 block = item / panels, panel = item % panels, own = std::min(size, count - block * size);
                Counts used = tiles.gather<M>(x.some(panel * PANEL, PANEL), padding, first + block * size, own,
                                              all.at(block, panel));
                if (panel == 0) all.used[block] = used;
            }
        });
        return all;
    }
    Planes at(i64 block, i64 panel) const { return {values + (block * panels + panel) * 36 * PLANE, PANEL, PLANE}; }
};

void convolve(Images x, const real* weight, bool backward, Images y, i64 images, i64 threads) {
    const Tiles tiles(images, y);
    const i64 padding = (y.height - x.height + 2) / 2, stride = 9 * (backward ? y : x).channels;
    for (i64 first = 0; first < tiles.count; first += BLOCKS * BLOCK) {
        const auto in = Gathered::of<Bt, 7>(tiles, x, padding, first, threads);
        const i64 panels = chunks(y.channels, PANEL), items = in.blocks * panels;
        share(items, std::min(threads, items), [&](i64, i64 item, i64 end) {
            for (Planes out = Planes::make<6>(BLOCK, PANEL); item < end; item++) {
                const i64 block = item / panels, to = item % panels * PANEL, outputs = y.some(to, PANEL).channels;
                const Counts& used = in.used[block];
                for (i64 from = 0; from < x.channels; from += PANEL) {
                    const i64 inputs = x.some(from, PANEL).channels;
                    Planes part = in.at(block, from / PANEL);
                    Planes packed = backward ? pack(weight + from * stride + 9 * to, stride, outputs, inputs, true)
                                             : pack(weight + to * stride + 9 * from, stride, inputs, outputs, false);
                    for (int p = 0; p < 36; p++)
                        Product<real>{part.at(p), PANEL, 1, packed.at(p), packed.row, out.at(p), PANEL, from > 0}
                            .run(used.of(p), inputs, packed.row);
                }
                tiles.scatter(out, first + block * in.size, used.of(1, 1), y.some(to, PANEL));
            }
        });
    }
}

void convolve_to_weight(Images x, Images y, i64 padding, real* gradient, i64 images, i64 threads) {
    const Tiles tiles(images, y);
    for (i64 first = 0; first < tiles.count; first += BLOCKS * BLOCK) {
        const auto in = Gathered::of<Bt, 7>(tiles, x, padding, first, threads);
        const auto out = Gathered::of<A, 8>(tiles, y, 0, first, threads);
        share(in.panels * out.panels, std::min(threads, in.panels * out.panels), [&](i64, i64 item, i64 end) {
            real *taps = scratch<real, 2>(9 * PANEL * PANEL), *turned = scratch<real, 3>(9 * PANEL * PANEL);
            for (Planes sums = Planes::make<4>(PANEL, PANEL); item < end; item++) {
                const i64 from = item % in.panels, to = item / in.panels;
                const i64 inputs = x.some(from * PANEL, PANEL).channels, outputs = y.some(to * PANEL, PANEL).channels;
                for (int p = 0; p < 36; p++)
                    for (i64 b = 0; b < in.blocks; b++)
                        Product<real>{in.at(b, from).at(p), 1, PANEL, out.at(b, to).at(p), PANEL, sums.at(p), PANEL, b > 0}
                            .run(inputs, in.used[b].of(p), padded(outputs));
                unpack(sums, inputs, padded(outputs), taps);
                transpose(taps, 9 * inputs, outputs, padded(outputs), turned, 9 * inputs);
                for (i64 i = 0; i < outputs; i++) {
                    real* line = gradient + 9 * ((to * PANEL + i) * x.channels + from * PANEL);
                    for (i64 j = 0; j < 9 * inputs; j++) line[j] = turned[i * 9 * inputs + j] + (first ? line[j] : 0);
                }
            }
        });
    }
}

}  // namespace wide
}  // namespace winograd

// `y` is 2 smaller than `x`, as large, or 2 larger, and that gives the padding.
KERNEL convolve(real* x, const real* weight, real* y, i64 images, i64 inputs, i64 height, i64 width, i64 outputs,
                i64 padding, i64 backward, i64 threads) {
    i64 growth = 2 * padding - 2;
    auto run = std::min(inputs, outputs) >= winograd::wide::CHANNELS ? winograd::wide::convolve : winograd::convolve;
    run({x, height, width, inputs}, weight, backward, {y, height + growth, width + growth, outputs}, images, threads);
}

KERNEL convolve_to_weight(real* x, real* upstream, real* gradient, i64 images, i64 inputs, i64 height, i64 width,
                          i64 outputs, i64 padding, i64 threads) {
    using namespace winograd;
    Images from{x, height, width, inputs}, to{upstream, height + 2 * padding - 2, width + 2 * padding - 2, outputs};
    if (std::min(inputs, outputs) >= wide::CHANNELS)
        return wide::convolve_to_weight(from, to, padding, gradient, images, threads);
    Tiles tiles(images, to);
    i64 block = 32, parts = std::min(threads, chunks(tiles.count, block));
    i64 length = padded(outputs), each = inputs * 9 * length;
    real* taps = scratch<real, 2>(parts * each);
    share(tiles.count, parts, [&](i64 part, i64 start, i64 end) {
        Planes sums = Planes::make<4>(inputs, outputs);
        Planes in = Planes::make<5>(block, inputs), out = Planes::make<6>(block, outputs);
        Prefetch xs(from, images, tiles.count), ys(to, images, tiles.count);
        for (i64 first = start, size; (size = std::min(block, end - first)) > 0; first += size) {
            xs.aim(first + size, first + 2 * size), ys.aim(first + size, first + 2 * size);
            Counts used = tiles.gather<Bt>(from, padding, first, size, in);
            tiles.gather<A>(to, 0, first, size, out);
            for (int place = 0; place < 36; place++, xs.some(), ys.some())
                Product<real>{in.at(place), 1, in.row, out.at(place), out.row, sums.at(place), sums.row, first > start}
                    .run(inputs, used.of(place), length);
        }
        unpack(sums, inputs, length, taps + part * each);
    });
    for (i64 part = 1; part < parts; part++)
        for (i64 i = 0; i < each; i += W) store(taps + i, load(taps + i) + load(taps + part * each + i));
    transpose(taps, inputs * 9, outputs, length, gradient, inputs * 9);
}
