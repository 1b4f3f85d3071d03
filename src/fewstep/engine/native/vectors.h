// What the kernels share: vectors of the machine's width, scratch memory, threads and a matrix product.
// The build defines REAL, the type of all arithmetic, and BF16 if activations are stored as bfloat16.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <new>
#include <vector>

#define KERNEL extern "C" __attribute__((visibility("default"))) void
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int BYTES = 64, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int BYTES = 32, REGISTERS = 16;
#else
constexpr int BYTES = 16, REGISTERS = 16;
#endif

template <class T, int N> struct Lanes { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T> constexpr int WIDTH = BYTES / sizeof(T);
template <class T> using Vec = typename Lanes<T, WIDTH<T>>::type;

using real = REAL;
using i64 = int64_t;
using vec = Vec<real>;
using mask = decltype(vec{} < vec{});
constexpr int W = WIDTH<real>;
template <class T> using Beside = typename Lanes<T, W>::type;  // as many lanes as `vec`

#ifdef BF16
using stored = uint16_t;
#else
using stored = real;
#endif

INLINE i64 chunks(i64 count, i64 size) { return (count + size - 1) / size; }
INLINE i64 padded(i64 count, i64 size = W) { return chunks(count, size) * size; }

#if defined(__AVX512F__) && !defined(__clang__)
#define MASKS
using Words = Lanes<int, 16>::type;
template <class T> INLINE uint16_t words(i64 left) { return (1u << std::max<i64>(left, 0) * sizeof(T) / 4) - 1; }
#endif

// Both touch only the first `left` lanes, if there are fewer than a whole vector.
template <class V, class T> INLINE V fetch(const T* from, i64 left) {
    V whole;
    if (__builtin_expect(left * i64(sizeof(T)) >= i64(sizeof(V)), 1)) return memcpy(&whole, from, sizeof(V)), whole;
#ifdef MASKS
    if constexpr (sizeof(V) == 64) return V(__builtin_ia32_loaddqusi512_mask((const int*)from, Words{}, words<T>(left)));
#endif
    V part{};
    return memcpy(&part, from, std::max<i64>(left, 0) * sizeof(T)), part;
}
template <class V, class T> INLINE void put(T* to, V value, i64 left) {
    if (__builtin_expect(left * i64(sizeof(T)) >= i64(sizeof(V)), 1)) return void(memcpy(to, &value, sizeof(V)));
#ifdef MASKS
    if constexpr (sizeof(V) == 64) return __builtin_ia32_storedqusi512_mask((int*)to, Words(value), words<T>(left));
#endif
    V part = value;
    memcpy(to, &part, std::max<i64>(left, 0) * sizeof(T));
}

template <class T> INLINE Vec<T> load(const T* from, i64 left = WIDTH<T>) { return fetch<Vec<T>>(from, left); }
template <class T> INLINE void store(T* to, Vec<T> value, i64 left = WIDTH<T>) { put(to, value, left); }

#ifdef BF16
INLINE vec load(const uint16_t* from, i64 left) {
    return vec(__builtin_convertvector(fetch<Beside<uint16_t>>(from, left), Beside<uint32_t>) << 16);
}
INLINE void store(uint16_t* to, vec value, i64 left) {  // to nearest, ties to even
    auto bits = Beside<uint32_t>(value);
    bits = value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Beside<uint32_t>{} + 0x7fc0;
    put(to, __builtin_convertvector(bits, Beside<uint16_t>), left);
}
#endif

// Memory that a thread keeps from call to call, so that its pages stay mapped and in cache.
template <class T, int SLOT> static T* scratch(i64 count) {
    thread_local std::vector<Vec<T>> kept;
    if (kept.size() < size_t(chunks(count, WIDTH<T>))) kept.resize(chunks(count, WIDTH<T>));
    return reinterpret_cast<T*>(kept.data());
}

// body(part, first, end) for each of `parts` even shares of `count` items, on a thread each.
template <class Body> INLINE void share(i64 count, i64 parts, Body body) {
    if (parts <= 1) return body(0, 0, count);
#pragma omp parallel for num_threads(parts)
    for (i64 part = 0; part < parts; part++) body(part, count * part / parts, count * (part + 1) / parts);
}

template <int SPAN, class T, size_t... L>
INLINE void swap_blocks(Vec<T>& a, Vec<T>& b, std::index_sequence<L...>) {
    constexpr int N = WIDTH<T>;
#ifdef __clang__
    auto low = __builtin_shufflevector(a, b, (L & SPAN ? L - SPAN + N : L)...);
    b = __builtin_shufflevector(a, b, (L & SPAN ? L + N : L + SPAN)...);
#else
    using Index = decltype(a < b);
    auto low = __builtin_shuffle(a, b, Index{(L & SPAN ? L - SPAN + N : L)...});
    b = __builtin_shuffle(a, b, Index{(L & SPAN ? L + N : L + SPAN)...});
#endif
    a = low;
}

// Combines all lanes, half of them at a time.
template <class T, int SPAN = WIDTH<T> / 2, class Combine> INLINE T across(Vec<T> lanes, Combine combine) {
    if constexpr (SPAN == 0) return lanes[0];
    else {
        Vec<T> other = lanes;
        swap_blocks<SPAN, T>(lanes, other, std::make_index_sequence<WIDTH<T>>());
        return across<T, SPAN / 2>(combine(lanes, other), combine);
    }
}

template <int SPAN, class T> INLINE void transpose_square(Vec<T>* rows) {
    if constexpr (SPAN > 0) {
        UNROLL for (int i = 0; i < WIDTH<T>; i++)
            if (!(i & SPAN)) swap_blocks<SPAN, T>(rows[i], rows[i + SPAN], std::make_index_sequence<WIDTH<T>>());
        transpose_square<SPAN / 2, T>(rows);
    }
}

// to[j][i] = from[i][j]. Rows of `to` are `length` long, and zero past `rows`.
template <class T> void transpose(const T* from, i64 rows, i64 columns, i64 stride, T* to, i64 length) {
    constexpr int N = WIDTH<T>;
    for (i64 i = 0; i < length; i += N)
        for (i64 j = 0; j < columns; j += N) {
            Vec<T> square[N];
            UNROLL for (int k = 0; k < N; k++)
                square[k] = i + k < rows ? load(from + (i + k) * stride + j, columns - j) : Vec<T>{};
            transpose_square<N / 2, T>(square);
            UNROLL for (int k = 0; k < N; k++)
                if (j + k < columns) store(to + (j + k) * length + i, square[k], length - i);
        }
}

// C = A B, or C += A B. A has any strides. The rows of B and C are whole vectors.
template <class T> struct Product {
    const T* a;
    i64 a_row, a_column;
    const T* b;
    i64 b_row;
    T* c;
    i64 c_row;
    bool add = false;

    static constexpr int N = WIDTH<T>, ROWS = 6, VECTORS = REGISTERS / 8;

    void run(i64 rows, i64 depth, i64 columns) const {
        for (i64 j = 0; j < columns; j += VECTORS * N)
            for (i64 i = 0; i < rows; i += ROWS) fitting<ROWS, VECTORS>(i, j, depth, rows - i, (columns - j) / N);
    }

    template <int R, int V> INLINE void fitting(i64 i, i64 j, i64 depth, i64 rows, i64 vectors) const {
        if constexpr (V > 1)
            if (vectors < V) return fitting<R, V - 1>(i, j, depth, rows, vectors);
        if constexpr (R > 1)
            if (rows < R) return fitting<R - 1, V>(i, j, depth, rows, V);
        block<R, V>(i, j, depth);
    }

    template <int R, int V> __attribute__((noinline)) void block(i64 i, i64 j, i64 depth) const {
        Vec<T> sums[R][V];
        T* to = c + i * c_row + j;
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++) sums[r][v] = add ? load(to + r * c_row + v * N) : Vec<T>{};
        const T *left = a + i * a_row, *right = b + j;
        for (i64 k = 0; k < depth; k++, left += a_column, right += b_row) {
            Vec<T> row[V];
            UNROLL for (int v = 0; v < V; v++) row[v] = load(right + v * N);
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++) sums[r][v] += left[r * a_row] * row[v];
        }
        const i64 stride = c_row;
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++) store(to + r * stride + v * N, sums[r][v]);
    }
};
