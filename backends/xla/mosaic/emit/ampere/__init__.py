"""What takes the place of Hopper's copy engine and tensor-core requests, from compute capability 8.0 on.

Threads copy tiles 16 bytes at a time with `cp.async`, and multiply them 16 rows to a warp with `mma`. The tiles lie in
shared memory and in registers just as they do on a Hopper, so all the rest of the emitter is the same.
"""
