"""What all the emitters share: stages as `jax.numpy`, and controllers as `lax` loops."""
