"""A handler that takes a query and GET, and chooses its reply's content type."""

HANDLER = """
import io
import wave

import numpy as np
from edge.handler import Handler, Response

class Speaker(Handler):
    allow_get = True

    def preprocess(self, data, query, form):
        return {"x": np.zeros((1, 4), np.float32), "_data": data, "_query": query, "_form": form}

    def postprocess(self, outputs):
        query = outputs["_query"]
        if query.files("type"):
            return Response(query.text("echo"), query.text("type"))
        if query.files("list"):
            fields = (*query.fields, *outputs["_form"].fields)
            return [outputs["_data"].decode(), *(f"{each.name}={each.data.decode()}" for each in fields)]
        file = io.BytesIO()
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 1, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(range(100, 150)) * int(160 * float(query.text("seconds", "1"))))
        return Response(file.getvalue(), "audio/wav")
"""
