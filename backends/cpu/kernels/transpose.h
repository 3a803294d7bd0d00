/* Transposing 32-bit words. */
#pragma once
#include "vector.h"

/* (rows, columns) at `from` to (columns, rows) at `to`. The strides between their rows count words. */
void transpose_words(void *to, i64 to_stride, const void *from, i64 from_stride, i64 rows, i64 columns);
