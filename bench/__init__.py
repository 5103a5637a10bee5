"""Benchmarks of Edge, alone and beside other servers."""
