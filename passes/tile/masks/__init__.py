"""What a loop can leave out under a mask: by intervals where positions decide, and by lists where data does."""
