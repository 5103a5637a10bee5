"""Private: requests and replies to and from bytes, with no transport."""
