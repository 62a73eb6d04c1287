"""Settings files in the analysis: which one a program loads, its values, and the libraries that compose them."""
