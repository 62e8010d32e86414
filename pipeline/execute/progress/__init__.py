"""What is counted while a job runs: progress, the circuit breaker, and the summary."""
