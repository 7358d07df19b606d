"""The core schedules requests and runs them in steps, in a process or on a thread of its own."""
