"""A handler that does as its input says, and writes down what it was given. tests/support/puppets.py drives it."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from edge.handler import Handler

STICKY = "CUDA failure 700: an illegal memory access was encountered ; GPU=0 ; hostname=box-7"
OUT_OF_MEMORY = "Failed to allocate memory for requested buffer of size 8589934592"


class Obedient(Handler):
    def __init__(self, context):
        self._control = Path(context.options["control"])
        self._in_hand = 0
        self._is_poisoned = False
        if (self._control / "crash-load").exists():
            ctypes.string_at(0)
        while (self._control / "hold-load").exists():
            time.sleep(0.005)

    def preprocess(self, data):
        text = data.decode()
        verb, _, argument = text.partition(" ")
        with (self._control / "journal").open("a") as journal:
            journal.write(f"{os.getpid()} {text[:60]!r}\n")
        self._in_hand += 1
        if verb == "segfault":
            ctypes.string_at(0)
        elif verb == "exit":
            os._exit(3)
        elif verb == "hang":
            time.sleep(1e6)
        elif verb == "wait":
            while not (self._control / argument).exists():
                time.sleep(0.005)
        elif verb == "print":
            print(argument)
        elif verb == "babble":
            print("chatter\n" * int(argument))
        elif verb == "spawn":
            text = str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"]).pid)
        elif verb == "sticky" and not (self._control / argument).exists():
            if argument != "always":
                (self._control / argument).touch()
            self._is_poisoned = True
        elif verb == "fits" and self._in_hand > int(argument.split()[0]):
            self._in_hand = 0
            raise RuntimeError(OUT_OF_MEMORY)
        if self._is_poisoned:
            raise RuntimeError(STICKY)
        return {"x": np.zeros((1, 4), np.float32), "_text": text}

    def postprocess(self, outputs):
        self._in_hand = 0
        return outputs["_text"]
