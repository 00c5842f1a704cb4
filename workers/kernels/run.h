/* All the kernels, for the instruction set whose file includes this. */
#include "vector.h"

#include "attention.h"
#include "linear.h"
#include "rows.h"

/* Every thread calls it, and it returns when all have done their share. */
TARGET void RUN(const struct op *op) {
    if (op->kind == OP_LINEAR) {
        linear(&op->linear, op->rows);
    } else if (op->kind == OP_ATTEND) {
        attend(&op->attend, op->rows);
    } else {
#pragma omp for schedule(static)
        for (int64_t row = 0; row < op->rows; row++) {
            if (op->kind == OP_NORM) norm(&op->norm, row);
            if (op->kind == OP_SWIGLU) swiglu(&op->swiglu, row);
            if (op->kind == OP_ADD) add(&op->add, row);
            if (op->kind == OP_ROTATE) rotate(&op->rotate, row);
            if (op->kind == OP_STORE) store(&op->store, row);
        }
    }
}
