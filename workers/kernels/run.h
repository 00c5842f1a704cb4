/* All the kernels, for the instruction set whose file includes this. */
#include "vector.h"

#include "attention.h"
#include "linear.h"
#include "rows.h"

/* Every thread calls it, and it returns when the op is done. */
TARGET void RUN(const struct op *op, struct member *self) {
    if (op->kind == OP_LINEAR) {
        linear(&op->linear, op->rows, self);
    } else if (op->kind == OP_ATTEND) {
        attend(&op->attend, op->rows, self);
    } else {
        FOR_OWN(row, self, op->rows) {
            if (op->kind == OP_NORM) norm(&op->norm, row);
            if (op->kind == OP_SWIGLU) swiglu(&op->swiglu, row);
            if (op->kind == OP_ADD) add(&op->add, row);
            if (op->kind == OP_ROTATE) rotate(&op->rotate, row);
            if (op->kind == OP_STORE) store(&op->store, row);
        }
    }
}
