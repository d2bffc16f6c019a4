"""Arrays as NumPy has them, with numbered axes. Each operation is one form of the language, on axes of its own."""
