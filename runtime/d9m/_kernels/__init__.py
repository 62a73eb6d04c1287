"""From a GPU kernel's bytes to a verdict. It imports only the standard library."""
