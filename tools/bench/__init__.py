"""Side-by-side benchmarks against the stock transformers `Trainer`."""
