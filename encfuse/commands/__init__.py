"""What `python -m encfuse` can do, one command a file."""
