"""Describes how the CPU and torch backends keep a head's key or value in int8.

A *group* is 32 values with one bfloat16 scale. A *strip* is the scales of two groups, and then their codes.
A row is as many strips as it takes, and ends with its last code, so its last group may be short.
A value is its code times its scale. That product is exact in float32, so it does not matter who computes it.

A few channels of a key are far larger than the others, and would leave those few levels. So each group of a
key is *mixed* before it is rounded: multiplied by a Hadamard matrix, and divided by its length. Queries are
multiplied by the same matrix, which leaves the scores as they were.
"""

GROUP = 32
STRIP = 2 * GROUP
SCALES_BYTES = 4  # A strip's two scales take so many bytes.
STRIP_BYTES = SCALES_BYTES + STRIP
LARGEST_CODE = 127  # A scale rounds by at most 2^-8 of itself, too little for a code to pass this.
LEAST_PEAK = 1e-30  # A group below this, such as zeros, takes its scale, which is still a normal number.


def int8_row_bytes(head_dim: int) -> int:
    return head_dim + SCALES_BYTES * -(-head_dim // STRIP)
