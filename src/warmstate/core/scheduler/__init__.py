"""The scheduler admits, chunks and preempts requests. It makes each step's plan and commits its result."""
