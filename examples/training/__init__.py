"""A small GPT whose attention is written in Headrace, trained from JAX and from PyTorch."""
