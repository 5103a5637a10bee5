"""TorchServe's inference API: a file or plain JSON in, the model's answer out."""

from edge.core.call import Call, Endpoint, Reply
from edge.core.errors import EdgeError, ModelNotFound, VersionNotFound, quoted
from edge.core.inference import HTTP_PREDICTIONS, InferRequest, ModelFacts, Outcome
from edge.core.spec import ModelSpec
from edge.wire.oip import error_reply
from edge.wire.torchserve import JSON, encode_json, encode_results
from edge.wire.torchserve_body import decode_body


class PredictionsEndpoint(Endpoint):
    """`/predictions/NAME`. The reply is written in the form that the request had."""

    method = HTTP_PREDICTIONS

    def decode(self, call: Call, body: bytes, model: tuple[ModelSpec, ModelFacts] | None) -> InferRequest:
        assert model is not None
        spec, facts = model
        content_type = call.headers.get(b"content-type", b"").decode("latin-1")
        inputs, call.memo = decode_body(body, content_type, facts.signature, spec.settings.handler)
        return InferRequest(call.model, call.version, inputs)

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        facts, content_type = outcome.facts, JSON
        assert facts is not None
        if facts.signature.text_only:
            body = encode_json(outcome.outputs, facts.signature, call.memo, is_batched=facts.batching.size > 0)
        else:
            body, content_type = encode_results(outcome.outputs, call.memo)
        return Reply(200, b"content-type: %b\r\n" % content_type, [body])

    def encode_error(self, call: Call, error: EdgeError) -> Reply:
        # TorchServe's scripts match on these two texts.
        if isinstance(error, ModelNotFound):
            error = ModelNotFound(f"Model not found: {_shown(call.model)}")
        elif isinstance(error, VersionNotFound):
            error = VersionNotFound(f"Model version: {_shown(call.version)} does not exist for model: {call.model}")
        return encode_error(error)

    def needs_model(self, call: Call) -> bool:
        return True


def encode_error(error: EdgeError) -> Reply:
    return error_reply(error, "message", {"code": error.status, "type": error.torchserve_type})


def _shown(name: str) -> str:
    return quoted(name).replace("'", "")
