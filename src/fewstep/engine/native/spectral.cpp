// GAP's step and its derivative, for a stack of small matrices. rules/gap.py is the definition.
#include <numeric>

#include "vectors.h"

namespace spectral {

using wide = Vec<double>;
constexpr int N = WIDTH<double>;

INLINE double sum(wide lanes) {
    return across<double>(lanes, [](wide a, wide b) { return a + b; });
}

// A symmetric matrix whose rows are padded with zeros, on its way to being diagonal.
struct Symmetric {
    i64 size, row;
    double *a, *basis;  // the basis has a vector in each row
    std::vector<double> diagonal = std::vector<double>(size), beside = std::vector<double>(size);

    // Householder's reflections. Row k keeps the vector v of I − v vᵀ, which clears that row beyond k + 1.
    void tridiagonalize() {
        std::vector<double> kept(row);
        double* p = kept.data();
        for (i64 k = 0; k < size; k++) {
            double* v = a + k * row;
            i64 first = (k + 1) / N * N;
            diagonal[k] = v[k];
            std::fill_n(v, k + 1, 0);
            wide squares{};
            for (i64 j = first; j < row; j += N) squares += load(v + j) * load(v + j);
            double norm = std::sqrt(sum(squares));
            if (norm < 1e-100) {
                std::fill_n(v, row, 0);
                continue;
            }
            beside[k] = v[k + 1] > 0 ? -norm : norm;
            double scale = 1 / std::sqrt(norm * (norm + std::abs(v[k + 1])));
            v[k + 1] -= beside[k];
            for (i64 j = first; j < row; j += N) store(v + j, load(v + j) * scale);
            combine(v, a, k + 1, first, p);
            wide overlap{};
            for (i64 j = first; j < row; j += N) overlap += load(p + j) * load(v + j);
            double half = sum(overlap) / 2;
            for (i64 j = first; j < row; j += N) store(p + j, load(p + j) - half * load(v + j));
            for (i64 j = first; j < row; j += N) {
                wide vs = load(v + j), ps = load(p + j);
                for (i64 i = k + 1; i < size; i++)
                    store(a + i * row + j, load(a + i * row + j) - v[i] * ps - p[i] * vs);
            }
        }
        double* q = scratch<double, 3>(size * row);
        std::fill_n(q, size * row, 0);
        for (i64 k = size - 1; k >= 0; k--) {
            const double* v = a + k * row;
            i64 first = (k + 1) / N * N;
            combine(v, q, k + 1, first, p);
            for (i64 j = first; j < row; j += N) {
                wide ps = load(p + j);
                for (i64 i = k + 1; i < size; i++) store(q + i * row + j, load(q + i * row + j) - v[i] * ps);
            }
            q[k * row + k] = 1;
        }
        transpose(q, size, size, row, basis, row);
    }

    // to = Σ weights[i]·matrix[i] over the rows from `top`, in the columns from `first`.
    void combine(const double* weights, const double* matrix, i64 top, i64 first, double* to) const {
        Product<double>{weights + top, 0, 1, matrix + top * row + first, row, to + first, 0}.run(1, size - top,
                                                                                                 row - first);
    }

    // Implicit QL sweeps with Wilkinson's shift. The largest entry is about 1, so smallness is absolute.
    void diagonalize() {
        double *d = diagonal.data(), *e = beside.data();
        for (i64 top = 0, sweeps = 0; top < size;) {
            i64 end = top;
            while (end + 1 < size && std::abs(e[end]) > 1e-16) end++;
            if (end == top || ++sweeps > 64) {
                top++, sweeps = 0;
                continue;
            }
            double ratio = (d[top + 1] - d[top]) / (2 * e[top]);
            double chased = d[end] - d[top] + e[top] / (ratio + std::copysign(std::sqrt(ratio * ratio + 1), ratio));
            double sine = 1, cosine = 1, moved = 0;
            for (i64 i = end - 1; i >= top; i--) {
                double bulge = sine * e[i], rest = cosine * e[i], square = bulge * bulge + chased * chased + 1e-300;
                double length = std::sqrt(square), inverse = length * (1 / square);
                e[i + 1] = length, sine = bulge * inverse, cosine = square > 1e-280 ? chased * inverse : 1;
                double below = d[i + 1] - moved, turn = (d[i] - below) * sine + 2 * cosine * rest;
                moved = sine * turn, d[i + 1] = below + moved, chased = cosine * turn - rest;
                for (double *upper = basis + i * row, *stop = upper + row, *lower = stop; upper < stop;
                     upper += N, lower += N) {
                    wide x = load(upper), y = load(lower);
                    store(upper, cosine * x - sine * y), store(lower, sine * x + cosine * y);
                }
            }
            d[top] -= moved, e[top] = chased, e[end] = 0;
        }
    }
};

// Eigenvalues that add up to less than this share of all are the gradient's own rounding errors.
constexpr double NEGLIGIBLE = sizeof(real) == 4 ? 1e-12 : 2e-16;

// Cholesky's method with pivoting: A ≈ Lᵀ L. Returns the number of rows in L, or 0 if that would be over `most`.
i64 factor(const Symmetric& gram, i64 most, double* l) {
    const i64 row = gram.row;
    std::vector<double> left(row), weights(most + 1);
    for (i64 i = 0; i < gram.size; i++) left[i] = gram.a[i * row + i];
    for (i64 k = 0; k < most; k++) {
        i64 pivot = std::max_element(left.begin(), left.end()) - left.begin();
        double *line = l + k * row, scale = 1 / std::sqrt(left[pivot]);
        std::copy_n(gram.a + pivot * row, row, line);
        for (i64 i = 0; i < k; i++) weights[i] = -l[i * row + pivot] * scale;
        weights[k] = scale;
        Product<double>{weights.data(), 0, 1, l, row, line, 0}.run(1, k + 1, row);
        left[pivot] = 0;
        wide total{};
        for (i64 j = 0; j < row; j += N) {
            wide rest = load(&left[j]) - load(line + j) * load(line + j);
            rest = rest > 0 ? rest : wide{};
            store(&left[j], rest), total += rest;
        }
        if (sum(total) <= NEGLIGIBLE) return k + 1;
    }
    return 0;
}

// Multiplies each of `count` rows by I − v vᵀ, where v is zero before `first`.
INLINE void reflect(double* rows, i64 count, i64 row, const double* v, i64 first) {
    for (double* line = rows; line < rows + count * row; line += row) {
        wide overlaps{};
        for (i64 j = first; j < row; j += N) overlaps += load(line + j) * load(v + j);
        double overlap = sum(overlaps);
        for (i64 j = first; j < row; j += N) store(line + j, load(line + j) - overlap * load(v + j));
    }
}

// A dense layer's gradient has at most the rank of the number of examples. With L = R Q, for a triangular R and an
// orthogonal Q, only the small matrix Rᵀ R needs its eigenvectors. Returns false if the rank is too high to gain.
bool diagonalize_low_rank(Symmetric& gram) {
    const i64 size = gram.size, row = gram.row, most = size * 3 / 4;
    double* l = scratch<double, 18>(most * row);
    const i64 rank = factor(gram, most, l), narrow = padded(rank, N);
    if (rank == 0) return false;
    double* r = scratch<double, 19>(3 * rank * narrow);
    Symmetric small{rank, narrow, r + rank * narrow, r + 2 * rank * narrow};
    std::fill_n(r, rank * narrow, 0);
    for (i64 k = 0; k < rank; k++) {
        double* v = l + k * row;
        std::copy_n(v, k, r + k * narrow), std::fill_n(v, k, 0);
        wide squares{};
        for (i64 j = 0; j < row; j += N) squares += load(v + j) * load(v + j);
        double norm = std::sqrt(sum(squares)), scale = 1 / std::sqrt(norm * (norm + std::abs(v[k])) + 1e-300);
        v[k] -= r[k * narrow + k] = v[k] > 0 ? -norm : norm;
        for (i64 j = 0; j < row; j += N) store(v + j, load(v + j) * scale);
        reflect(v + row, rank - k - 1, row, v, k / N * N);
    }
    Product<double>{r, 1, narrow, r, narrow, small.a, narrow}.run(rank, rank, narrow);
    small.tridiagonalize();
    small.diagonalize();
    std::fill_n(gram.basis, size * row, 0);
    for (i64 i = 0; i < size; i++) {
        if (i < rank) std::copy_n(small.basis + i * narrow, rank, gram.basis + i * row);
        else gram.basis[i * row + i] = 1;
        gram.diagonal[i] = i < rank ? small.diagonal[i] : 0;
    }
    for (i64 k = rank - 1; k >= 0; k--) reflect(gram.basis, size, row, l + k * row, k / N * N);
    return true;
}

void decompose(const real* matrix, i64 rows, i64 columns, double* eigenvalues, real* basis) {
    constexpr i64 DEPTH = 64, PANEL = Product<double>::VECTORS * N;
    i64 row = padded(rows, N);
    Symmetric gram{rows, row, scratch<double, 0>(rows * row), scratch<double, 1>(rows * row)};
    real* narrow = scratch<real, 7>(DEPTH * row);
    double* turned = scratch<double, 8>(DEPTH * row);
    for (i64 k = 0; k < columns; k += DEPTH) {
        i64 depth = std::min(DEPTH, columns - k);
        transpose(matrix + k, rows, depth, columns, narrow, row);
        std::copy_n(narrow, depth * row, turned);
        for (i64 j = 0; j < row; j += PANEL)  // the upper triangle
            Product<double>{turned, 1, row, turned + j, row, gram.a + j, row, k > 0}
                .run(std::min(rows, j + PANEL), depth, std::min(PANEL, row - j));
    }
    double trace = 0;
    for (i64 i = 0; i < rows; i++) trace += gram.a[i * row + i];
    // A gradient that has diverged passes through, and is reported with its cause.
    double unit = std::isnormal(trace) ? 1 / trace : 0;
    for (i64 i = 0; i < rows; i++) {
        std::fill(gram.a + i * row + rows, gram.a + (i + 1) * row, 0);
        for (i64 j = i; j < rows; j++)
            gram.a[j * row + i] = gram.a[i * row + j] = unit ? gram.a[i * row + j] * unit : 0;
    }
    if (!unit || !diagonalize_low_rank(gram)) gram.tridiagonalize(), gram.diagonalize();
    std::vector<i64> order(rows);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](i64 i, i64 j) { return gram.diagonal[i] > gram.diagonal[j]; });
    // Any basis serves a zero gradient, such as LoRA's first. This is the one that gap.py gets.
    if (!unit) std::reverse(order.begin(), order.end());
    for (i64 i = 0; i < rows; i++) {
        eigenvalues[i] = unit ? std::max(0.0, gram.diagonal[order[i]]) * trace : 0;
        std::copy_n(gram.basis + order[i] * row, rows, basis + i * rows);
    }
}

struct Matrix {
    real* values;
    i64 rows, columns, row, column = 1;

    template <int SLOT> static Matrix make(i64 rows, i64 columns) {
        return {scratch<real, SLOT>(rows * padded(columns)), rows, columns, padded(columns)};
    }
    // The same values in rows of whole vectors: a copy, unless they are so already.
    template <int SLOT> static Matrix of(real* values, i64 rows, i64 columns) {
        if (columns % W == 0) return {values, rows, columns, columns};
        Matrix copy = make<SLOT>(rows, columns);
        for (i64 i = 0; i < rows; i++)
            for (i64 j = 0; j < columns; j += W) store(&copy(i, j), load(values + i * columns + j, columns - j));
        return copy;
    }
    void save(real* to) const {
        for (i64 i = 0; to != values && i < rows; i++)
            for (i64 j = 0; j < columns; j += W) store(to + i * columns + j, load(values + i * row + j), columns - j);
    }
    real& operator()(i64 i, i64 j) const { return values[i * row + j * column]; }
    Matrix T() const { return {values, columns, rows, column, row}; }
    Matrix product(Matrix a, Matrix b, bool add = false) const {
        for (i64 k = 0; k < a.columns; k += 96)
            Product<real>{&a(0, k), a.row, a.column, &b(k, 0), b.row, values, row, add || k > 0}
                .run(rows, std::min<i64>(96, a.columns - k), row);
        return *this;
    }
};

// U M Uᵀ, from Uᵀ.
Matrix preconditioner(Matrix ut, const real* diagonal) {
    Matrix scaled = Matrix::make<9>(ut.rows, ut.rows);
    for (i64 i = 0; i < ut.rows; i++)
        for (i64 j = 0; j < ut.rows; j += W) store(&scaled(i, j), load(&ut(i, j)) * diagonal[i]);
    return Matrix::make<10>(ut.rows, ut.rows).product(ut.T(), scaled);
}

template <class Body> void each(i64 count, i64 threads, Body body) {
    share(count, std::min(count, threads), [&](i64, i64 first, i64 end) {
        for (i64 i = first; i < end; i++) body(i);
    });
}

}  // namespace spectral

#define STACK i64 count, i64 rows, i64 columns

// Eigenvalues of G Gᵀ in descending order, and Uᵀ.
KERNEL spectrum(const real* matrix, double* eigenvalues, real* basis, STACK, i64 threads) {
    spectral::each(count, threads, [&](i64 i) {
        spectral::decompose(matrix + i * rows * columns, rows, columns, eigenvalues + i * rows,
                            basis + i * rows * rows);
    });
}

KERNEL in_basis(real* matrix, const real* diagonal, real* basis, real* result, STACK, i64 threads) {
    using namespace spectral;
    each(count, threads, [&](i64 i) {
        i64 at = i * rows * columns;
        Matrix p = preconditioner(Matrix::of<11>(basis + i * rows * rows, rows, rows), diagonal + i * rows);
        Matrix g = Matrix::of<12>(matrix + at, rows, columns);
        Matrix::of<13>(result + at, rows, columns).product(p, g).save(result + at);
    });
}

// A negative τ holds U constant.
KERNEL in_basis_backward(real* upstream, real* matrix, const real* diagonal, real* basis, const double* eigenvalues,
                         real* to_matrix, real* to_diagonal, STACK, double tau, double noise, i64 threads) {
    using namespace spectral;
    each(count, threads, [&](i64 task) {
        i64 at = task * rows * columns;
        const real* m = diagonal + task * rows;
        Matrix ut = Matrix::of<11>(basis + task * rows * rows, rows, rows),
               up = Matrix::of<14>(upstream + at, rows, columns);
        Matrix result = Matrix::of<13>(to_matrix + at, rows, columns).product(preconditioner(ut, m), up);

        // Only the first `rank` rows of Uᵀ G are not zero.
        const double* values = eigenvalues + task * rows;
        const i64 rank = std::max<i64>(1, std::find(values, values + rows, 0.0) - values);
        double largest = std::max<double>(std::sqrt(values[0]), std::numeric_limits<real>::min());
        Matrix unit = Matrix::make<9>(rank, rows);
        for (i64 i = 0; i < rank; i++)
            for (i64 j = 0; j < rows; j += W) store(&unit(i, j), load(&ut(i, j)) / real(largest));
        Matrix rotated = Matrix::make<15>(rank, columns).product(unit, Matrix::of<12>(matrix + at, rows, columns));
        Matrix turned = Matrix::make<16>(columns, rank), narrow = Matrix::make<9>(rows, rank);
        transpose(rotated.values, rank, columns, rotated.row, turned.values, turned.row);
        Matrix overlap = Matrix::make<10>(rows, rank).product(ut, narrow.product(up, turned));
        for (i64 i = 0; i < rows; i++) to_diagonal[task * rows + i] = i < rank ? overlap(i, i) * largest : 0;
        if (tau >= 0) {
            std::vector<double> relative(values, values + rows);
            for (double& value : relative) value = value / largest / largest;
            Matrix coupling = Matrix::make<17>(rows, rank);
            std::fill(&coupling(rank, 0), &coupling(rows, 0), 0);
            transpose(overlap.values, rank, rank, overlap.row, coupling.values, coupling.row);
            for (i64 i = 0; i < rows; i++) {
                real *line = &coupling(i, 0), *other = &overlap(i, 0);
#pragma omp simd
                for (i64 j = 0; j < rank; j++) {
                    double gap = relative[i] - relative[j], damping = tau * (relative[i] + relative[j]) + noise;
                    line[j] = (line[j] + other[j]) * (m[i] - m[j]) * real(gap / (gap * gap + damping * damping));
                }
            }
            result.product(narrow.product(ut.T(), coupling), rotated, true);
        }
        result.save(to_matrix + at);
    });
}
