"""The methods, one in each file. Each uses only public names, so you can copy one to start."""
