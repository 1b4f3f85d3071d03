// What the functions that engine/codegen writes are made of.
#pragma once
#include <atomic>

#include "vectors.h"

#define ENTRY extern "C" __attribute__((visibility("default"))) int
#define POINTER __attribute__((visibility("default"))) void*
#define STEP static __attribute__((noinline)) void

// As in PyTorch, each of these passes a NaN on.
template <class T> INLINE T choose(bool first, T a, T b) { return first ? a : b; }
template <class T> INLINE T relu(T x) { return x < 0 ? T(0) : x; }
template <class T> INLINE T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> INLINE T sign(T x) { return T(x > 0) - T(x < 0); }
template <class T> INLINE T power(T x, T exponent) { return exponent == 3 ? x * x * x : std::pow(x, exponent); }
template <class T> INLINE void add_to(T& total, T x) { total += x; }
template <class T> INLINE void raise_to(T& largest, T x) { largest = maximum(largest, x); }

template <class... Arguments> INLINE void invoke(void* kernel, Arguments... arguments) {
    reinterpret_cast<void (*)(Arguments...)>(kernel)(arguments...);
}

static thread_local bool out_of_range;
static thread_local i64 kernel_threads;

INLINE i64 within(i64 index, i64 size) { return index >= 0 && index < size ? index : (out_of_range = true, 0); }

// Returns whether any task met an index that was out of range. A task that is alone gives the threads to its kernels.
template <class Task> INLINE int each_task(i64 tasks, i64 parts, i64 threads, Task task) {
    std::atomic<bool> failed{false};
    share(tasks, std::min(parts, threads), [&](i64 part, i64 first, i64 end) {
        out_of_range = false, kernel_threads = tasks == 1 ? threads : 1;
        for (i64 index = first; index < end; index++) task(part, index);
        if (out_of_range) failed = true;
    });
    return failed;
}

// The tasks are added in order, so the sum does not depend on the number of threads.
template <class T, i64 COUNT, i64 TASKS> STEP add_up(char* __restrict to, const char* __restrict parts, i64 stride) {
    memcpy(to, parts, COUNT * sizeof(T));
    for (i64 task = 1; task < TASKS; task++)
        for (i64 i = 0; i < COUNT; i++) ((T*)to)[i] += ((const T*)(parts + task * stride))[i];
}

// X = A⁻¹ B, by Gaussian elimination with partial pivoting on the rows of [A B].
template <class T, int SIZE, int COLUMNS, int X_ROW, int X_COLUMN> INLINE void solve(T* x, const T* a, const T* b) {
    constexpr int LENGTH = SIZE + COLUMNS;
    auto rows = reinterpret_cast<T(*)[LENGTH]>(scratch<T, 0>(SIZE * LENGTH));
    for (int i = 0; i < SIZE; i++)
        std::copy_n(a + i * SIZE, SIZE, rows[i]), std::copy_n(b + i * COLUMNS, COLUMNS, rows[i] + SIZE);
    for (int k = 0; k < SIZE; k++) {
        int pivot = k;
        for (int i = k + 1; i < SIZE; i++) pivot = std::abs(rows[i][k]) > std::abs(rows[pivot][k]) ? i : pivot;
        if (pivot != k) std::swap(rows[k], rows[pivot]);
        for (int i = k + 1; i < SIZE; i++) {
            const T factor = rows[i][k] / rows[k][k];
            for (int j = k + 1; j < LENGTH; j++) rows[i][j] -= factor * rows[k][j];
        }
    }
    for (int k = SIZE - 1; k >= 0; k--) {
        for (int j = 0; j < COLUMNS; j++) x[k * X_ROW + j * X_COLUMN] = rows[k][SIZE + j] /= rows[k][k];
        for (int i = 0; i < k; i++)
            for (int j = SIZE; j < LENGTH; j++) rows[i][j] -= rows[i][k] * rows[k][j];
    }
}

// C = A B, for sizes and strides that are known when compiling. C and the rows of B are contiguous.
template <class T, int ROWS, int DEPTH, int COLUMNS, int A_ROW, int A_COLUMN, int B_ROW> struct Fixed {
    static constexpr int N = WIDTH<T>, PANEL = REGISTERS / 8 * N;

    static INLINE void run(T* c, const T* a, const T* b) {
        constexpr int WHOLE = COLUMNS / PANEL * PANEL;
        if constexpr (WHOLE > 0)
            for (int j = 0; j < WHOLE; j += PANEL) panel<PANEL>(c + j, a, b + j);
        if constexpr (WHOLE < COLUMNS) panel<COLUMNS - WHOLE>(c + WHOLE, a, b + WHOLE);
    }

    template <int WIDE> static INLINE void panel(T* c, const T* a, const T* b) {
        constexpr int V = (WIDE + N - 1) / N, MOST = std::min(10, (REGISTERS - V - 2) / V);
        constexpr int BLOCKS = (ROWS + MOST - 1) / MOST, R = (ROWS + BLOCKS - 1) / BLOCKS, WHOLE = ROWS / R * R;
        for (int i = 0; i < WHOLE; i += R) block<R, V, WIDE>(c + i * COLUMNS, a + i * A_ROW, b);
        if constexpr (WHOLE < ROWS) block<ROWS - WHOLE, V, WIDE>(c + WHOLE * COLUMNS, a + WHOLE * A_ROW, b);
    }

    template <int R, int V, int WIDE> static INLINE void block(T* c, const T* a, const T* b) {
        Vec<T> sums[R][V] = {};
        for (int k = 0; k < DEPTH; k++) {
            Vec<T> row[V];
            UNROLL for (int v = 0; v < V; v++) row[v] = load(b + k * B_ROW + v * N, WIDE - v * N);
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++) sums[r][v] += a[r * A_ROW + k * A_COLUMN] * row[v];
        }
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++) store(c + r * COLUMNS + v * N, sums[r][v], WIDE - v * N);
    }
};
