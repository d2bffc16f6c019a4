"""The importers: from a function of JAX or PyTorch to the language.

    from_jax, from_torch  ->  arrays  ->  writing  ->  dsl

Both libraries number their axes, and the language names them. `from_jax` and `from_torch` spell each operation with the
few of `arrays`, where every operation has fresh axes. `writing` finds out which of those are one, and writes `.hr`.
That text is then compiled like any other, so what `text()` shows is what runs.
"""
