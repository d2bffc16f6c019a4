"""Runs a program, and checks and reports what it did."""
