"""Sequences: requests that are steps of one stream, in order, with state that the front keeps between them.

`sequencer` is the Servable, `table` and `steps` are what it holds, and `tensors` what it adds to a step and keeps of
the answer. `instances` and `slots` are for Python models. `directory` knows which version holds which sequence.
"""
