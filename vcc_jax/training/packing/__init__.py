"""Packs: several runs that take their steps together. A sweep drives them, and `train` does not know of them."""
