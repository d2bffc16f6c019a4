"""From what the user passes to checked options and typed arrays."""
