"""What `generate.py` runs on the device: the pass over the prompt, the steps after it, and the choice of tokens."""
