"""What can be read off a program without running it. Nothing here changes one."""
