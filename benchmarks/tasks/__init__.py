"""What real models and data achieve in a swarm. docs/task-results.md holds the figures."""
