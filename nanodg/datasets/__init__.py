"""The benchmarks: finding, fetching, decoding, caching and splitting them."""
