"""The `mosaic_gpu` emitter. `plan` maps a kernel onto a Hopper thread block, and `emit` traces that with Pallas."""
