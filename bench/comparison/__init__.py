"""bench/compare: Convoy beside every packaged MPI. docs/benchmarks.md gives the method."""
