"""What kernels run on: the compiler, threads, programs and memory."""
