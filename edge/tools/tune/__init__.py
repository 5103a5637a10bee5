"""The parts of `edge bench`."""
