// BatchNorm under a batch's own statistics, folded into the convolution before it, with two derivatives.
//
// The patches have mean m and covariance C. For one filter w, with r = 1/√(wᵀC w + ε):
//
//     w′ = γ r w        b′ = β − w′ᵀm
//
// Given the gradients D and d of those two, and with P = D − d m:
//
//     dβ = d        dγ = r wᵀP        dw = γ r (P − r² (wᵀP) C w)
#include "vectors.h"

namespace fold {

struct Taps {  // one number for each tap of a filter
    i64 size;
    double values[36];

    template <class Value> static Taps of(i64 size, Value value) {
        Taps taps;
        taps.size = size;
        for (i64 i = 0; i < size; i++) taps.values[i] = value(i);
        return taps;
    }
    template <class T> static Taps at(const T* from, i64 size) { return of(size, [&](i64 i) { return from[i]; }); }
    double operator[](i64 i) const { return values[i]; }
    double dot(const double* other) const {
        double total = 0;
#pragma omp simd reduction(+ : total)
        for (i64 i = 0; i < size; i++) total += values[i] * other[i];
        return total;
    }
    Taps under(const double* matrix) const { return of(size, [&](i64 i) { return dot(matrix + i * size); }); }
};

struct Filter {
    Taps w, cw;
    double r;
    Filter(const real* weight, const double* covariance, i64 taps, double eps)
        : w(Taps::at(weight, taps)), cw(w.under(covariance)), r(1 / std::sqrt(std::max(0.0, w.dot(cw.values)) + eps)) {}
};

}  // namespace fold

using fold::Taps;

#define FOLD \
    const real *weight, const real *gamma, const double *mean, const double *covariance, i64 outputs, i64 taps, \
        double eps, i64

KERNEL fold_forward(const real* beta, real* folded, real* bias, FOLD) {
    for (i64 c = 0; c < outputs; c++) {
        auto [w, cw, r] = fold::Filter(weight + c * taps, covariance, taps, eps);
        for (i64 i = 0; i < taps; i++) folded[c * taps + i] = gamma[c] * r * w[i];
        bias[c] = beta[c] - gamma[c] * r * w.dot(mean);
    }
}

KERNEL fold_backward(const real* dfolded, const real* dbias, real* dweight, real* dgamma, FOLD) {
    for (i64 c = 0; c < outputs; c++) {
        auto [w, cw, r] = fold::Filter(weight + c * taps, covariance, taps, eps);
        Taps p = Taps::of(taps, [&](i64 i) { return dfolded[c * taps + i] - dbias[c] * mean[i]; });
        double wp = w.dot(p.values);
        for (i64 i = 0; i < taps; i++) dweight[c * taps + i] = gamma[c] * r * (p[i] - r * r * wp * cw[i]);
        dgamma[c] = r * wp;
    }
}

// The gradients of uᵀdw + uγ dγ.
KERNEL fold_second(const real* uweight, const real* ugamma, const real* dfolded, const real* dbias, real* to_dfolded,
                   real* to_dbias, real* to_weight, real* to_gamma, FOLD) {
    for (i64 c = 0; c < outputs; c++) {
        fold::Filter filter(weight + c * taps, covariance, taps, eps);
        const Taps &w = filter.w, &cw = filter.cw, u = Taps::at(uweight + c * taps, taps), cu = u.under(covariance);
        Taps p = Taps::of(taps, [&](i64 i) { return dfolded[c * taps + i] - dbias[c] * mean[i]; });
        double r = filter.r, rr = r * r, scale = gamma[c] * r, wp = w.dot(p.values), up = u.dot(p.values);
        double along = r * ugamma[c] - scale * rr * u.dot(cw.values);
        Taps to_p = Taps::of(taps, [&](i64 i) { return scale * u[i] + along * w[i]; });
        double by_cw = -rr * (wp * (3 * along - 2 * r * ugamma[c]) + scale * up);
        for (i64 i = 0; i < taps; i++) {
            to_dfolded[c * taps + i] = to_p[i];
            to_weight[c * taps + i] = along * p[i] + by_cw * cw[i] - scale * rr * wp * cu[i];
        }
        to_dbias[c] = -to_p.dot(mean);
        to_gamma[c] = r * (up - rr * wp * u.dot(cw.values));
    }
}
