"""Sequences: requests that are steps of one stream, in order, with state that the front keeps between them.

`sequencer` is the Servable, `steps` what it holds, `tensors` what it adds to a step and keeps of the answer, and
`directory` knows which version holds which sequence.
"""
