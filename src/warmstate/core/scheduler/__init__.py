"""Requests, admission, chunking and preemption: makes a step plan and commits its result."""
