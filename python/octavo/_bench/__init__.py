"""`octavo bench`: Octavo against torch and the limits. docs/benchmarks.md has the method."""
