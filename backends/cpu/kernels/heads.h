/* Tensors of attention heads, as Python describes them. */
#pragma once
#include "vector.h"

/* (batch, heads, length, size), with the last dimension contiguous. Both are mirrored in attention.py. */
struct heads {
    void *data;
    i64 batch_stride, head_stride, stride;
};

struct shape {
    i64 batch, heads, kv_heads, length, size, type;
    double scale;
};

INLINE void *head_of(const struct heads *x, i64 batch, i64 head, i64 row, int type) {
    return at(x->data, batch * x->batch_stride + head * x->head_stride + row * x->stride, type);
}
