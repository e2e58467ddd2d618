"""What `toolkit sweep` and `toolkit compare` are made of."""
