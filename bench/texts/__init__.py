"""Embeddings of real sentences through `/v1/embeddings`, against a bare loop and another server."""
