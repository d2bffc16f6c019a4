"""What the passes expect a choice to cost."""
