// A ReLU MLP over thousands of rows: its outputs, and the gradient and curvature of any sum of losses on them.
//
// Rows go through all layers a tile at a time, so nothing leaves the cache. A unit that is off in every row of a tile
// adds nothing to any derivative, and is left out of that tile. `mlp_order` puts like rows together, so that many are.
//
// The weights are one vector: each layer's matrix and then its bias, and last the `extras`, outputs that are weights.
// With V a direction in the weights, h a layer's activations and δ the loss's slope at its units:
//     ḣ = [h > 0]·(V h₋ + W ḣ₋)        e = C ẏ at the outputs, for each row's Hessian C
//     e₋ = [h₋ > 0]·(Wᵀe + Vᵀδ)        H V = e h₋ᵀ + δ ḣ₋ᵀ
// Without δ that is the Gauss-Newton product. Without V, and with e = δ, it is the gradient.
#include <numeric>

#include "vectors.h"

constexpr i64 TILE = 64;

// Level 0 is the inputs, and level depth + 1 the outputs.
struct Net {
    i64 rows, inputs, width, depth, units, extras;

    i64 top() const { return depth + 1; }
    i64 size(i64 level) const { return level == 0 ? inputs : level == top() ? units : width; }
    i64 weights_at(i64 level) const { return level == 1 ? 0 : weights_at(level - 1) + size(level - 1) * (size(level - 2) + 1); }
    i64 kept_at(i64 level) const { return level == 0 ? 0 : kept_at(level - 1) + size(level - 1) + 1; }
    i64 most() const { return std::max({inputs, width, units + extras}) + 1; }
};

// The units of one level that are on somewhere in a tile. Their rows of `h` are followed by a row of ones.
struct Level {
    int32_t *count, *ids;
    real* h;

    Level(const Net& net, int32_t* all_ids, real* kept, i64 tile, i64 level) {
        const i64 at = tile * net.kept_at(net.top() + 1) + net.kept_at(level);
        count = all_ids + at, ids = count + 1, h = kept + at * TILE;
    }
};

// The part of a layer's matrix that joins the units of `to` and `from`, with the bias as its last column.
static void gather(const Net& net, const real* weights, i64 level, Level to, Level from, real* __restrict part) {
    const i64 stride = net.size(level - 1), columns = *from.count;
    const real *matrix = weights + net.weights_at(level), *bias = matrix + net.size(level) * stride;
    for (i64 j = 0; j < *to.count; j++, part += columns + 1) {
        const real* row = matrix + to.ids[j] * stride;
        for (i64 k = 0; k < columns; k++) part[k] = row[from.ids[k]];
        part[columns] = bias[to.ids[j]];
    }
}

static void scatter(const Net& net, real* sums, i64 level, Level to, Level from, const real* part, i64 part_stride) {
    const i64 stride = net.size(level - 1), columns = *from.count;
    real *matrix = sums + net.weights_at(level), *bias = matrix + net.size(level) * stride;
    for (i64 j = 0; j < *to.count; j++, part += part_stride) {
        real* row = matrix + to.ids[j] * stride;
        for (i64 k = 0; k < columns; k++) row[from.ids[k]] += part[k];
        bias[to.ids[j]] += part[columns];
    }
}

static void keep_where_on(real* values, Level level) {
    for (i64 i = 0; i < *level.count * TILE; i += W) store(values + i, load(level.h + i) > 0 ? load(values + i) : vec{});
}

// ReLU, and then drop the units that are off in every row. NaN counts as on, so that it is passed along.
static void activate(Level level) {
    i64 kept = 0;
    for (i64 j = 0; j < *level.count; j++) {
        mask off = ~mask{};
        for (i64 i = 0; i < TILE; i += W) {
            const vec z = load(level.h + j * TILE + i);
            off &= z <= 0;
            store(level.h + kept * TILE + i, z <= 0 ? vec{} : z);
        }
        const mask all = ~mask{};
        level.ids[kept] = j;
        kept += memcmp(&off, &all, sizeof(mask)) != 0;
    }
    *level.count = kept;
}

static void split(const real* x, i64 inputs, i64* first, i64 count) {
    if (count <= TILE) return;
    std::vector<real> low(x + *first * inputs, x + (*first + 1) * inputs), high = low;
    for (i64 i = 1; i < count; i++)
        for (i64 k = 0; k < inputs; k++) {
            const real value = x[first[i] * inputs + k];
            low[k] = std::min(low[k], value), high[k] = std::max(high[k], value);
        }
    i64 widest = 0;
    for (i64 k = 1; k < inputs; k++) widest = high[k] - low[k] > high[widest] - low[widest] ? k : widest;
    const i64 half = chunks(count, TILE) / 2 * TILE;
    std::nth_element(first, first + half, first + count, [&](i64 a, i64 b) { return x[a * inputs + widest] < x[b * inputs + widest]; });
    split(x, inputs, first, half), split(x, inputs, first + half, count - half);
}

// The leaves of a k-d tree, a tile each.
KERNEL mlp_order(const real* x, i64* order, i64 rows, i64 inputs, i64) {
    std::iota(order, order + rows, 0);
    split(x, inputs, order, rows);
}

// x is (rows, inputs), and y (units + extras, rows).
KERNEL mlp_forward(const real* weights, const real* x, real* y, int32_t* ids, real* kept, i64 rows, i64 inputs,
                   i64 width, i64 depth, i64 units, i64 extras, i64) {
    const Net net{rows, inputs, width, depth, units, extras};
    real* part = scratch<real, 0>(net.most() * net.most());
    for (i64 tile = 0; tile * TILE < rows; tile++) {
        const i64 first = tile * TILE, left = std::min(TILE, rows - first);
        for (i64 level = 0; level <= net.top(); level++) {
            const Level to(net, ids, kept, tile, level);
            std::iota(to.ids, to.ids + (*to.count = net.size(level)), 0);
            if (level == 0) {
                transpose(x + first * inputs, left, inputs, inputs, to.h, TILE);
            } else {
                const Level from(net, ids, kept, tile, level - 1);
                gather(net, weights, level, to, from, part);
                Product<real>{part, *from.count + 1, 1, from.h, TILE, to.h, TILE}.run(*to.count, *from.count + 1, TILE);
                if (level < net.top()) activate(to);
            }
            std::fill_n(to.h + *to.count * TILE, TILE, real(1));
        }
        const real* outputs = Level(net, ids, kept, tile, net.top()).h;
        for (i64 j = 0; j < units; j++) std::copy_n(outputs + j * TILE, left, y + j * rows + first);
    }
    for (i64 j = 0; j < extras; j++) std::fill_n(y + (units + j) * rows, rows, weights[net.weights_at(net.top() + 1) + j]);
}

// Adds to `sums`. `slope` is laid out as y is, and `bends` is (outputs, outputs, rows). Either `direction` and `bends`,
// or `slope`, may be null.
KERNEL mlp_backward(const real* weights, const real* direction, const real* slope, const real* bends, real* sums,
                    int32_t* ids, real* kept, i64 rows, i64 inputs, i64 width, i64 depth, i64 units, i64 extras, i64) {
    const Net net{rows, inputs, width, depth, units, extras};
    const i64 top = net.top(), outputs = units + extras, extras_at = net.weights_at(top + 1), most = padded(net.most());
    const bool second = direction && slope;
    real *all_w = scratch<real, 0>(extras_at), *all_v = scratch<real, 1>(extras_at);
    real *moved = scratch<real, 2>((net.kept_at(top) + outputs) * TILE), *part = scratch<real, 3>(most * most);
    real *e = scratch<real, 4>(5 * most * TILE), *delta = e + most * TILE, *next_e = delta + most * TILE;
    real *next_delta = next_e + most * TILE, *turned = next_delta + most * TILE;

    for (i64 tile = 0; tile * TILE < rows; tile++) {
        const i64 first = tile * TILE, left = rows - first;
        const auto level_of = [&](i64 level) { return Level(net, ids, kept, tile, level); };
        const auto moved_at = [&](i64 level) { return moved + net.kept_at(level) * TILE; };

        for (i64 level = 1; level <= top; level++) {
            const Level to = level_of(level), from = level_of(level - 1);
            const i64 j = *to.count, k = *from.count;
            real *w = all_w + net.weights_at(level), *v = all_v + net.weights_at(level);
            if (level > 1) gather(net, weights, level, to, from, w);
            if (!direction) continue;
            gather(net, direction, level, to, from, v);
            Product<real>{v, k + 1, 1, from.h, TILE, moved_at(level), TILE}.run(j, k + 1, TILE);
            if (level > 1) Product<real>{w, k + 1, 1, moved_at(level - 1), TILE, moved_at(level), TILE, true}.run(j, k, TILE);
            if (level < top) keep_where_on(moved_at(level), to);
        }

        for (i64 j = 0; direction && j < extras; j++) std::fill_n(moved_at(top) + (units + j) * TILE, TILE, direction[extras_at + j]);
        for (i64 j = 0; j < outputs; j++)
            for (i64 i = 0; i < TILE; i += W) {
                vec own = slope ? load(slope + j * rows + first + i, left - i) : vec{}, sum{};
                for (i64 k = 0; direction && k < outputs; k++)
                    sum += load(bends + (j * outputs + k) * rows + first + i, left - i) * load(moved_at(top) + k * TILE + i);
                store(delta + j * TILE + i, own), store(e + j * TILE + i, direction ? sum : own);
            }
        for (i64 j = 0; j < extras; j++) sums[extras_at + j] += std::accumulate(e + (units + j) * TILE, e + (units + j + 1) * TILE, real(0));

        for (i64 level = top; level > 0; level--) {
            const Level to = level_of(level), from = level_of(level - 1);
            const i64 j = *to.count, k = *from.count, stride = padded(k + 1);
            transpose(from.h, k + 1, TILE, TILE, turned, stride);
            Product<real>{e, TILE, 1, turned, stride, part, stride}.run(j, TILE, stride);
            if (second && level > 1) {
                transpose(moved_at(level - 1), k, TILE, TILE, turned, stride);
                Product<real>{delta, TILE, 1, turned, stride, part, stride, true}.run(j, TILE, stride);
            }
            scatter(net, sums, level, to, from, part, stride);
            if (level == 1) break;

            const real *w = all_w + net.weights_at(level), *v = all_v + net.weights_at(level);
            Product<real>{w, 1, k + 1, e, TILE, next_e, TILE}.run(k, j, TILE);
            if (second) Product<real>{v, 1, k + 1, delta, TILE, next_e, TILE, true}.run(k, j, TILE);
            keep_where_on(next_e, from);
            if (second && level > 2) {
                Product<real>{w, 1, k + 1, delta, TILE, next_delta, TILE}.run(k, j, TILE);
                keep_where_on(next_delta, from);
            }
            std::swap(e, next_e), std::swap(delta, next_delta);
        }
    }
}
