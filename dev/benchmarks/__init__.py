"""Side-by-side timings. `make bench` runs them; docs/results.md has the method and figures."""
