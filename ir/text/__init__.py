"""The text form of a program, and the reading of any source file."""
