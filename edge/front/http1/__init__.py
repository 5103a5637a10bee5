"""Private: HTTP/1.1, from bytes to calls and from replies to bytes."""
