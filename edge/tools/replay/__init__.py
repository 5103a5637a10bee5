"""The parts of `edge replay`."""
