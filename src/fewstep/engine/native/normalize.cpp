// BatchNorm, max-pool and ReLU in one pass over channels-last images, with its first and second derivatives.
//
// With r = 1/√(variance + ε), x̂ = r·(z − mean), and g the upstream gradient at the winners and 0 elsewhere:
//
//     dβ = Σg        dγ = Σ g x̂        dz = γ r·centre(g),  where centre(a) = a − ⟨a⟩ − x̂·⟨a x̂⟩
//
// ⟨·⟩ is a channel's mean if the statistics are the batch's `own`, and 0 if they are given. For cotangents u, uγ and uβ
// of those three, S = Σ u dz + uγ dγ + uβ dβ, and with q = Σ u·centre(g):
//
//     ∂S/∂g = γ r·centre(u) + uγ x̂ + uβ        ∂S/∂γ = r q
//     ∂S/∂z = r·(uγ − γ r ⟨u x̂⟩)·centre(g) − γ r²·(⟨g x̂⟩·centre(u) + x̂·⟨u·centre(g)⟩)
#include "pooling.h"

namespace normalization {

// A vector of channels over the pixels of one window. At an odd edge a window is cut short, and pools nothing.
template <int SIDE> struct Window {
    static constexpr int COUNT = SIDE * SIDE;
    i64 first, across, down, pooled, left;
    bool wide, tall;

    INLINE bool whole() const { return wide && tall; }
    INLINE bool has(int place) const { return (wide || place % SIDE == 0) && (tall || place < SIDE); }
    INLINE i64 at(int place) const { return first + place % SIDE * across + place / SIDE * down; }
    INLINE void read(const stored* from, vec (&values)[COUNT]) const {
        UNROLL for (int i = 0; i < COUNT; i++) values[i] = has(i) ? load(from + at(i), left) : vec{};
    }
    template <class Value> INLINE void write(stored* to, Value value) const {
        UNROLL for (int i = 0; i < COUNT; i++) if (has(i)) store(to + at(i), value(i), left);
    }
};

template <int COUNT> struct Pixels {
    vec unit[COUNT];  // x̂
    vec best;
    Choice choice;
};

struct Channels {
    vec mean, r, gamma, beta;

    // Recomputing the choice from z costs less than storing it.
    template <int SIDE> INLINE auto pixels(const Window<SIDE>& window, const stored* z) const {
        Pixels<SIDE * SIDE> found;
        vec values[SIDE * SIDE];
        window.read(z, values);
        UNROLL for (int i = 0; i < SIDE * SIDE; i++)
            found.unit[i] = (values[i] - mean) * r, values[i] = found.unit[i] * gamma + beta;
        found.choice = Choice::among(values, found.best);
        return found;
    }
};

template <int SIDE> struct Layer {
    const real *statistics, *gamma, *beta;
    i64 images, channels, height, width, threads;
    real slope;
    std::vector<real> r;

    Layer(const real* statistics, const real* gamma, const real* beta, const i64* shape, double eps, double slope,
          i64 threads)
        : statistics(statistics), gamma(gamma), beta(beta), images(shape[0]), channels(shape[1]), height(shape[2]),
          width(shape[3]), threads(threads), slope(slope), r(channels) {
        for (i64 c = 0; c < channels; c++) r[c] = 1 / std::sqrt(statistics[channels + c] + eps);
    }

    INLINE vec of(const real* values, i64 c) const { return load(values + c, channels - c); }
    INLINE Channels at(i64 c) const { return {of(statistics, c), of(r.data(), c), of(gamma, c), of(beta, c)}; }
    INLINE vec g(const Window<SIDE>& window, const stored* upstream, Choice choice) const {
        return window.whole() ? choice.activate(load(upstream + window.pooled, window.left), slope) : vec{};
    }

    // For a row of windows and a vector of channels, start(c) gives visit(window, sums). Returns the SUMS totals of
    // each channel, which are added up image by image, and so do not depend on the number of threads.
    template <int SUMS, class Start> std::vector<real> sweep(Start start) const {
        i64 length = padded(channels), rows = height / SIDE, columns = width / SIDE;
        std::vector<real> parts(images * SUMS * length), totals(SUMS * length);
        i64 worth = chunks(images * channels * height * width, 1 << 15);
        share(images, std::min({threads, images, worth}), [&](i64, i64 first, i64 end) {
            for (i64 image = first; image < end; image++)
                for (i64 y = 0; y * SIDE < height; y++)
                    for (i64 c = 0; c < channels; c += W) {
                        auto visit = start(c);
                        vec sums[SUMS + 1] = {};
                        const i64 across = channels, down = width * channels, count = columns;
                        i64 from = (image * height + y * SIDE) * down + c, to = (image * rows + y) * count * across + c;
                        i64 x = 0;
                        if (y < rows && c + W <= channels)
                            for (; x < count; x++, from += SIDE * across, to += across)
                                visit(Window<SIDE>{from, across, down, to, W, true, true}, sums);
                        for (; x * SIDE < width; x++, from += SIDE * across, to += across)
                            visit(Window<SIDE>{from, across, down, to, channels - c, x < count, y < rows}, sums);
                        UNROLL for (int k = 0; k < SUMS; k++) {
                            real* part = &parts[(image * SUMS + k) * length + c];
                            store(part, load(part) + sums[k]);
                        }
                    }
        });
        std::vector<double> wide(totals.size());
        for (i64 image = 0; image < images; image++)
            for (size_t i = 0; i < wide.size(); i++) wide[i] += parts[image * wide.size() + i];
        std::copy(wide.begin(), wide.end(), totals.begin());
        return totals;
    }

    real share_of_each(bool own) const { return own ? 1.0 / (images * height * width) : 0; }

#define VISIT (const Window<SIDE>& window, vec* sums) __attribute__((always_inline))

    void forward(const stored* z, stored* y) const {
        sweep<0>([&](i64 c) {
            return [=, own = at(c), slope = slope] VISIT {
                if (!window.whole()) return;
                auto p = own.pixels(window, z);
                store(y + window.pooled, p.choice.activate(p.best, slope), window.left);
            };
        });
    }

    void backward(const stored* z, const stored* upstream, stored* dz, real* dgamma, real* dbeta, bool own) const {
        auto totals = sweep<2>([&](i64 c) {
            return [=, layer = at(c)] VISIT {
                auto p = layer.pixels(window, z);
                vec winner = g(window, upstream, p.choice);
                sums[0] += winner, sums[1] += winner * p.choice.pick(p.unit);
            };
        });
        std::copy_n(&totals[0], channels, dbeta), std::copy_n(&totals[padded(channels)], channels, dgamma);
        real each = share_of_each(own);
        sweep<0>([&](i64 c) {
            return [=, layer = at(c), g1 = of(dbeta, c) * each, gx = of(dgamma, c) * each] VISIT {
                auto p = layer.pixels(window, z);
                vec winner = g(window, upstream, p.choice), scale = layer.gamma * layer.r;
                window.write(dz, [&](int i) { return scale * (p.choice.at(i, winner) - g1 - p.unit[i] * gx); });
            };
        });
    }

    void second(const stored* z, const stored* upstream, const stored* u, const real* ugamma, const real* ubeta,
                const real* dgamma, const real* dbeta, stored* to_upstream, stored* to_z, real* to_gamma,
                bool own) const {
        auto totals = sweep<3>([&](i64 c) {
            return [=, layer = at(c)] VISIT {
                auto p = layer.pixels(window, z);
                vec us[SIDE * SIDE];
                window.read(u, us);
                UNROLL for (int i = 0; i < SIDE * SIDE; i++) sums[0] += us[i], sums[1] += us[i] * p.unit[i];
                sums[2] += g(window, upstream, p.choice) * p.choice.pick(us);
            };
        });
        real *sum_u = &totals[0], *sum_ux = sum_u + padded(channels), *q = sum_ux + padded(channels);
        real each = share_of_each(own);
        for (i64 c = 0; c < channels; c++)
            q[c] -= each * (sum_u[c] * dbeta[c] + sum_ux[c] * dgamma[c]), to_gamma[c] = r[c] * q[c];
        sweep<0>([&](i64 c) {
            Channels layer = at(c);
            vec g1 = of(dbeta, c) * each, gx = of(dgamma, c) * each, u1 = of(sum_u, c) * each,
                ux = of(sum_ux, c) * each;
            vec scale = layer.gamma * layer.r, u_gamma = of(ugamma, c), u_beta = of(ubeta, c);
            vec by_g = layer.r * (u_gamma - scale * ux), by_u = -scale * layer.r * gx;
            vec by_unit = -scale * layer.r * of(q, c) * each - by_g * gx - by_u * ux, rest = -by_g * g1 - by_u * u1;
            return [=] VISIT {
                auto p = layer.pixels(window, z);
                vec us[SIDE * SIDE], winner = by_g * g(window, upstream, p.choice), unit = p.choice.pick(p.unit);
                window.read(u, us);
                window.write(to_z,
                             [&](int i) { return p.choice.at(i, winner) + by_u * us[i] + by_unit * p.unit[i] + rest; });
                vec through = scale * (p.choice.pick(us) - u1 - unit * ux) + u_gamma * unit + u_beta;
                if (window.whole()) store(to_upstream + window.pooled, p.choice.activate(through, slope), window.left);
            };
        });
    }
};

}  // namespace normalization

#define LAYER \
    const real *statistics, const real *gamma, const real *beta, i64 images, i64 channels, i64 height, i64 width, \
        double eps, double slope, i64 pooled, i64 own, i64 threads
#define WITH_LAYER(call) \
    i64 shape[] = {images, channels, height, width}; \
    if (pooled) normalization::Layer<2>(statistics, gamma, beta, shape, eps, slope, threads).call; \
    else normalization::Layer<1>(statistics, gamma, beta, shape, eps, slope, threads).call

KERNEL normalize(const stored* z, stored* y, LAYER) { WITH_LAYER(forward(z, y)); }

KERNEL normalize_backward(const stored* z, const stored* upstream, stored* dz, real* dgamma, real* dbeta, LAYER) {
    WITH_LAYER(backward(z, upstream, dz, dgamma, dbeta, own));
}

KERNEL normalize_second(const stored* z, const stored* upstream, const stored* u, const real* ugamma, const real* ubeta,
                        const real* dgamma, const real* dbeta, stored* to_upstream, stored* to_z, real* to_gamma,
                        LAYER) {
    WITH_LAYER(second(z, upstream, u, ugamma, ubeta, dgamma, dbeta, to_upstream, to_z, to_gamma, own));
}

// Each channel's mean and then each one's variance. Blocks that fit in the cache are centred on their own mean, and
// are joined in float64.
KERNEL moments(const stored* z, real* statistics, i64 pixels, i64 channels, i64 threads) {
    constexpr i64 BLOCK = 64;
    i64 blocks = chunks(pixels, BLOCK), length = padded(channels);
    real* parts = scratch<real, 2>(2 * blocks * length);
    share(blocks, std::min(threads, chunks(pixels * channels, 1 << 16)), [&](i64, i64 first, i64 end) {
        for (i64 block = first; block < end; block++)
            for (i64 c = 0; c < channels; c += W) {
                i64 count = std::min(BLOCK, pixels - block * BLOCK);
                const stored* from = z + block * BLOCK * channels + c;
                vec mean{}, squares{};
                for (i64 i = 0; i < count; i++) mean += load(from + i * channels, channels - c);
                mean /= real(count);
                for (i64 i = 0; i < count; i++) {
                    vec centred = load(from + i * channels, channels - c) - mean;
                    squares += centred * centred;
                }
                store(parts + 2 * block * length + c, mean), store(parts + (2 * block + 1) * length + c, squares);
            }
    });
    std::vector<double> sums(channels), squares(channels);
    for (i64 block = 0; block < blocks; block++) {
        double count = std::min(BLOCK, pixels - block * BLOCK);
        for (i64 c = 0; c < channels; c++) {
            double offset = double(parts[2 * block * length + c]) - parts[c];
            sums[c] += count * offset, squares[c] += parts[(2 * block + 1) * length + c] + count * offset * offset;
        }
    }
    for (i64 c = 0; c < channels; c++) {
        double offset = sums[c] / pixels;
        statistics[c] = parts[c] + offset, statistics[channels + c] = squares[c] / pixels - offset * offset;
    }
}
