"""`octavo bench`: Octavo against torch SDPA and the roofline. docs/benchmarks.md has the method."""
