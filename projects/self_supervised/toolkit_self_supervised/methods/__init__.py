"""One file for each method. Copy one to start your own: it imports only public names."""
