"""Fuzzes the native reader of ModelInferRequest against the protobuf library."""

import random

from harness import fuzz

from tests.support.infer_messages import check_against_library, random_request


def one_input(data):
    check_against_library(data)


if __name__ == "__main__":
    messages = (random_request(random.Random(seed)).SerializeToString() for seed in range(200))
    fuzz(one_input, (data for data in messages if len(data) < 500))
