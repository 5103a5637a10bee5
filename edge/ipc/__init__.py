"""Private: what the front and its children share."""
