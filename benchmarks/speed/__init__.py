"""The secure sum against Flower, NVIDIA FLARE's CKKS settings, and the floor."""
