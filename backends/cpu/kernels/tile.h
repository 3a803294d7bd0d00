/* The inner loop of product.c, for instruction sets that multiply the operands as they come.
 *
 * A tile's header has three functions. `arrange_left` and `arrange_panel` put the operands into the form
 * that `sum_group` reads, and that turns zeros into the exact sums of `lines` lines from `line` on, which
 * are group g. */
#pragma once
#include "product.h"

INLINE int arrange_left(struct left *left, i64 group_lines, int small) {
    (void)left, (void)group_lines, (void)small;
    return 0;
}

INLINE void arrange_panel(uint32_t *words, i64 lines, int small) { (void)words, (void)lines, (void)small; }

INLINE void sum_group(ints sums[STRIP][2], const struct task *t, i64 row, i64 g, i64 line, i64 lines,
                      int small) {
    const uint32_t *strip = strip_of(t->left, row) + line * STRIP, *panel = t->panel.words + line * PANEL;
    undo_zeros(sums, t, row, g, small);
    for (; lines; lines--, strip += STRIP, panel += PANEL) add_line(sums, strip, panel, small);
}
