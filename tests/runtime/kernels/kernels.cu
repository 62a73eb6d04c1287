// Kernels named `varies_*` add floats atomically. Those named `stable_*` look as if they might, and do not.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void

KERNEL varies_f32(float* p, float v) { atomicAdd(p, v); }
KERNEL varies_f64(double* p, double v) { p[1] = atomicAdd(p, v); }
KERNEL varies_f16(__half* p, __half v) { atomicAdd(p, v); }
KERNEL varies_f16x2(__half2* p, __half2 v) { atomicAdd(p, v); }
KERNEL varies_bf16(__nv_bfloat16* p, __nv_bfloat16 v) { atomicAdd(p, v); }
KERNEL varies_bf16x2(__nv_bfloat162* p, __nv_bfloat162 v) { atomicAdd(p, v); }

KERNEL varies_shared(float* p) {
    __shared__ float cells[8];
    atomicAdd(cells + threadIdx.x % 8, p[threadIdx.x]);
    __syncthreads();
    *p = cells[0];
}

template <typename Word, typename Update>
__device__ void update(Word* cell, Word seen, Update next) {
    for (Word expected = ~seen; expected != seen;) {
        expected = seen;
        seen = atomicCAS(cell, expected, next(expected));
    }
}

KERNEL varies_swapped_f64(unsigned long long* p, double v) {
    update(p, *p, [=](auto old) { return __double_as_longlong(__longlong_as_double(old) + v); });
}
KERNEL varies_swapped_from_a_guess(int* p, float v) {
    update(p, 0, [=](int old) { return __float_as_int(__int_as_float(old) + v); });
}
KERNEL varies_swapped_product(int* p, float v) {
    update(p, *p, [=](int old) { return __float_as_int(__int_as_float(old) * v); });
}
KERNEL varies_swapped_half_of_a_word(unsigned* p, __half v, int shift) {
    update(p, *p, [=](unsigned old) {
        float sum = __half2float(__ushort_as_half(old >> shift)) + __half2float(v);
        return (old & ~(0xffffu << shift)) | __half_as_ushort(__float2half(sum)) << shift;
    });
}

__device__ __noinline__ void add(float* p, float v) { atomicAdd(p, v); }
__device__ __noinline__ void add_twice(float* p, float v) { add(p, v), add(p + 1, v); }
__device__ __noinline__ void store(float* p, float v) { *p = v; }
__device__ void (*table[])(float*, float) = {add, store};

KERNEL varies_in_a_callee(float* p, float v) { add_twice(p, v); }
KERNEL varies_through_a_pointer(float* p, int which) { table[which](p, 1); }
KERNEL stable_callee(float* p, float v) { store(p, v); }

KERNEL stable_integer(int* p, float v) { atomicAdd(p, int(v * 3 + 1)); }
KERNEL stable_fixed_point(unsigned long long* p, double v) { atomicAdd(p, (unsigned long long)(v * 65536 + 0.5)); }
KERNEL stable_exchange(float* p, float v) { atomicExch(p, v + 1); }
KERNEL stable_swapped_integer(int* p, float v) {
    update(p, *p, [=](int old) { return min(old + int(v * 3 + 1), 99); });
}
KERNEL stable_swapped_maximum(int* p, const float* v) {
    update(p, *p, [=](int old) { return __float_as_int(fmaxf(__int_as_float(old), v[0] * v[1] + v[2])); });
}
KERNEL stable_swapped_half_minimum(unsigned short* p, __half v) {
    update(p, *p, [=](unsigned short old) {
        return __half_as_ushort(__float2half(fminf(__half2float(__ushort_as_half(old)), __half2float(v))));
    });
}

KERNEL stable_lock(int* lock, volatile float* p, float v) {
    while (atomicCAS(lock, 0, 1)) {}
    *p = *p + v;
    __threadfence();
    atomicExch(lock, 0);
}

KERNEL stable_hash_insert(int* slots, const float* points, const int* empty, int size) {
    int key = int(points[threadIdx.x] * 8 + points[0]);
    for (int slot = key % size;; slot = (slot + 1) % size) {
        int seen = atomicCAS(slots + slot, *empty, key);
        if (seen == *empty || seen == key) return;
    }
}

#if __CUDA_ARCH__ >= 900
#define BULK(operation)                                                                               \
    __shared__ float cells[64];                                                                       \
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group." operation " [%0], [%1], 256;" \
                 :: "l"(p), "r"(unsigned(__cvta_generic_to_shared(cells))))

KERNEL varies_vector(float4* p, float4 v) { atomicAdd(p, v); }
KERNEL varies_bulk_f32(void* p) { BULK("add.f32"); }
KERNEL varies_bulk_bf16(void* p) { BULK("add.noftz.bf16"); }
KERNEL stable_bulk_integer(void* p) { BULK("add.u32"); }
KERNEL stable_bulk_maximum(void* p) { BULK("max.f16"); }

KERNEL varies_tensor(void* map, unsigned cells) {
    asm volatile("cp.reduce.async.bulk.tensor.1d.global.shared::cta.add.tile.bulk_group [%0, {%2}], [%1];"
                 :: "l"(map), "r"(cells), "r"(0));
}
KERNEL varies_across_gpus(float* p, float v) {
    asm volatile("multimem.red.relaxed.sys.global.add.f32 [%0], %1;" :: "l"(p), "f"(v));
}
#endif
