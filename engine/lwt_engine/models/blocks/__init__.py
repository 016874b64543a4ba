"""What each block of `shared/configs/blocks.py` holds and computes."""
