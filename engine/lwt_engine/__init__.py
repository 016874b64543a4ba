"""Token ids in, token ids out. Importing this package alone does not import torch."""
