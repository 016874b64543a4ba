"""The fused ops that models are written in, and their back ends."""
