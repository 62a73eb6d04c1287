"""What is known about each library: the format of the tables, and looking names up in them."""
