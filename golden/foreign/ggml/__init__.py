"""Records an unmodified program that uses ggml: see docs/ggml-programs.md."""
