// The part of XLA's foreign function interface that the kernels read, in its stable binary layout.
// Declaring it here lets the package build without JAX. XLA refuses a version that it has dropped.

#pragma once
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum { XLA_MAJOR = 0, XLA_MINOR = 3, XLA_ASKS_VERSION = 1 };

typedef struct { size_t size; void *extension; } Header;
typedef struct { Header header; int dtype; void *data; int64_t rank, *shape; } Buffer;
typedef struct { Header header; int64_t count; void *types; Buffer **buffers; } Buffers;
typedef struct { Header header; void *api, *context; int stage; Buffers arguments, results; } Call;
typedef struct { size_t size; Header version; int major, minor; } Metadata;
typedef struct { size_t size; int type; void *next; Metadata *metadata; } Extension;

// XLA calls each kernel once without buffers, to ask which version it speaks.
static inline int answers_version(const Call *call) {
    const Extension *extension = call->header.extension;
    if (!extension || extension->type != XLA_ASKS_VERSION) return 0;
    extension->metadata->major = XLA_MAJOR;
    extension->metadata->minor = XLA_MINOR;
    return 1;
}

static inline long size_of(const Buffer *buffer) {
    long size = 1;
    for (int axis = 0; axis < buffer->rank; axis++) size *= buffer->shape[axis];
    return size;
}
