"""The secure sum against Flower, FATE, NVIDIA FLARE's CKKS settings, and the floor."""
