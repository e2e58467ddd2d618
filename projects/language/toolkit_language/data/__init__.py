"""Reading text files and turning them into batches of tokens."""
