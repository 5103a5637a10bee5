"""Tells a request for a model's task from one for its tensors."""

from msgspec import structs

from edge.core.errors import BadRequest
from edge.core.inference import InferRequest, ModelFacts
from edge.core.task import TASK_INPUT


def facts_for(request: InferRequest, facts: ModelFacts) -> ModelFacts:
    """The model's facts as this request meets them: with the task's signature, if it is for that. Raises BadRequest."""
    task = facts.task
    if task is None or not request.inputs or request.inputs[0].name != TASK_INPUT:
        return facts
    if task.problem:
        raise BadRequest(
            f"model '{request.model}' takes only tensors, as it cannot work as {task.name}: {task.problem}"
        )
    return structs.replace(facts, signature=task.signature or facts.signature)
