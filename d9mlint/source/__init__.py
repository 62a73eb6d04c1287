"""Finding, decoding and writing files; settings and requirements."""
