"""Settings in, a plan out. No tensors and no devices."""
