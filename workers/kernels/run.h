/* All the kernels in float32 arithmetic, for the instruction set whose file includes this. */
#include "attention.h"
#include "rows.h"
#include "widening.h"

#include "linear.h"

static TARGET void widening_linear(const struct linear *op, int64_t rows, struct member *self) {
    if (op->stored == STORED_BFLOAT16)
        linear(op, rows, STORED_BFLOAT16, self);
    else if (op->stored == STORED_FLOAT16)
        linear(op, rows, STORED_FLOAT16, self);
    else
        linear(op, rows, STORED_FLOAT32, self);
}

/* Every thread calls it, and it returns when the op is done. */
TARGET void RUN(const struct op *op, int64_t rows, struct member *self) {
    if (op->kind == OP_LINEAR) {
        widening_linear(&op->linear, rows, self);
    } else if (op->kind == OP_ATTEND) {
        attend(&op->attend, rows, self);
    } else {
        FOR_OWN(row, self, rows) {
            if (op->kind == OP_NORM) norm(&op->norm, row);
            if (op->kind == OP_SWIGLU) swiglu(&op->swiglu, row);
            if (op->kind == OP_ADD) add(&op->add, row);
            if (op->kind == OP_ROTATE) rotate(&op->rotate, row);
            if (op->kind == OP_STORE) store(&op->store, row);
        }
    }
}
