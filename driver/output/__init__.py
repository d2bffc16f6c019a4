"""Reports as text, CSV and traces."""
