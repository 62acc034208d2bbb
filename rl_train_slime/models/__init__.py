"""Model families, and where a model's files are."""
