/* A stand-in for libcuda.so.1 in host memory. It fails any call whose arguments are not those expected. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CONTEXT 0x7f00c0c0c0c0
#define STREAM 0x7f0057575757
#define REQUIRE(condition) if (!(condition)) return 1 /* CUDA_ERROR_INVALID_VALUE */

typedef struct { unsigned char bytes[64]; } Handle;
typedef struct { int source_order, hints[4]; unsigned flags; } CopyAttributes;

static __thread uint64_t current;
static uint64_t base, pinned;
static size_t size;

static int version(void) { return atoi(getenv("FAKE_CUDA_VERSION")); }

int fake_cuDriverGetVersion(int *out) { *out = version(); return 0; }
int fake_cuDeviceGet(int *out, int ordinal) { *out = 100 + ordinal; return 0; }
int fake_cuDevicePrimaryCtxRetain(uint64_t *out, int device) { REQUIRE(device == 103); *out = CONTEXT; return 0; }
int fake_cuCtxSetCurrent(uint64_t context) { current = context; return 0; }

int fake_cuStreamCreateWithPriority(uint64_t *out, unsigned flags, int priority) {
    REQUIRE(current == CONTEXT && flags == 1 && priority < 0);
    *out = STREAM;
    return 0;
}

int fake_cuMemcpyAsync(void *to, void *from, size_t count, uint64_t stream) {
    REQUIRE(version() < 13000 && stream == STREAM);
    memcpy(to, from, count);
    return 0;
}

int fake_cuMemcpyBatchAsync(void **to, void **from, size_t *sizes, size_t count, CopyAttributes *attributes,
                            size_t *firsts, size_t num_attributes, uint64_t stream) {
    static const CopyAttributes expected = {.source_order = 1, .flags = 1};
    REQUIRE(version() >= 13000 && stream == STREAM && num_attributes == 1 && firsts[0] == 0);
    REQUIRE(!memcmp(attributes, &expected, sizeof expected));
    for (size_t i = 0; i < count; i++) memcpy(to[i], from[i], sizes[i]);
    return 0;
}

int fake_cuMemHostRegister(uint64_t address, size_t count, unsigned flags) {
    REQUIRE(current == CONTEXT && count == 4096 && flags == 1);
    pinned = address;
    return 0;
}

int fake_cuMemHostUnregister(uint64_t address) { REQUIRE(address == pinned); pinned = 0; return 0; }

int fake_cuMemAlloc(uint64_t *out, size_t count) {
    if (!(*out = base = (uint64_t)calloc(size = count, 1))) return 2; /* CUDA_ERROR_OUT_OF_MEMORY */
    return 0;
}

int fake_cuMemGetAddressRange(uint64_t *start, size_t *count, uint64_t address) {
    REQUIRE(address >= base && address < base + size);
    *start = base, *count = size;
    return 0;
}

int fake_cuIpcGetMemHandle(Handle *out, uint64_t address) {
    REQUIRE(address == base);
    for (int i = 0; i < 64; i++) out->bytes[i] = 4 * i;
    return 0;
}

int fake_cuIpcOpenMemHandle(uint64_t *out, Handle handle, unsigned flags) {
    for (int i = 0; i < 64; i++) REQUIRE(handle.bytes[i] == 4 * i && flags == 1);
    *out = base;
    return 0;
}

int fake_cuIpcCloseMemHandle(uint64_t address) { REQUIRE(address == base); return 0; }

int cuGetProcAddress_v2(const char *name, void **out, int wanted_version, uint64_t flags, int *status) {
    char own[200];
    snprintf(own, sizeof own, "fake_%s", name);
    *out = dlsym(dlopen("libcuda.so.1", RTLD_NOW), own);
    return 0;
}
