"""Process isolation: each runner executes in a worker process, so that its hangs and crashes are results."""
