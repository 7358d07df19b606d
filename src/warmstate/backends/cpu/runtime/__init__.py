"""These modules provide what kernels run on: the compiler, threads, programs and memory."""
