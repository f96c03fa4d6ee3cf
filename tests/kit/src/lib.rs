//! What apilane's tests, example and benchmarks share.
