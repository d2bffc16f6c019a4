"""Lets a reduction share one sweep with the reductions whose final values it needs."""
