// Adam's update for a list of tensors. On a small model, PyTorch's spends its time on getting to each of them.
#include "vectors.h"

struct Parameter {
    real *weight, *gradient, *first, *second;
    float* step;
    i64 size, in_rule, decays;
};

KERNEL gradient_norms(const Parameter* parameters, double* norms, i64 count, i64) {
    for (const Parameter* p = parameters; p < parameters + count; p++) {
        Beside<double> squares{};
        for (i64 i = 0; i < p->size; i += W) {
            auto values = __builtin_convertvector(load(p->gradient + i, p->size - i), Beside<double>);
            squares += values * values;
        }
        double total = 0;
        for (int lane = 0; lane < W; lane++) total += squares[lane];
        *norms++ = real(std::sqrt(total));
    }
}

KERNEL adam(const Parameter* parameters, i64 count, double scale, double model_rate, double rule_rate,
            double weight_decay, double beta1, double beta2, double epsilon, i64) {
    for (const Parameter* p = parameters; p < parameters + count; p++) {
        const double step = ++*p->step;
        const real rate = (p->in_rule ? rule_rate : model_rate) / (1 - std::pow(beta1, step));
        const real unbias = 1 / std::sqrt(1 - std::pow(beta2, step)), decay = p->decays ? weight_decay : 0;
        real *__restrict weight = p->weight, *__restrict first = p->first, *__restrict second = p->second;
#pragma omp simd
        for (i64 i = 0; i < p->size; i++) {
            real gradient = p->gradient[i] * real(scale) + decay * weight[i];
            first[i] += real(1 - beta1) * (gradient - first[i]);
            second[i] = real(beta2) * second[i] + real(1 - beta2) * gradient * gradient;
            weight[i] -= rate * first[i] / (std::sqrt(second[i]) * unbias + real(epsilon));
        }
    }
}
