"""The ops as Numba kernels, recorded once and replayed in a single parallel region."""
