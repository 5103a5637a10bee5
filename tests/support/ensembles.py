"""Writes the `config.pbtxt` of an ensemble."""

FOUR = "data_type: TYPE_FP32 dims: 4"
TEXTS = "data_type: TYPE_STRING dims: -1"


def step(model, inputs, outputs, version=-1):
    maps = [f'input_map {{ key: "{key}" value: "{value}" }}' for key, value in inputs.items()]
    maps += [f'output_map {{ key: "{key}" value: "{value}" }}' for key, value in outputs.items()]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}'


def chain(*models, takes="x", gives="y"):
    """Steps that pass the ensemble's `x` through each model in turn, to its `y`."""
    names = ["x", *(f"t{number}" for number in range(1, len(models))), "y"]
    return [step(model, {takes: names[at]}, {gives: names[at + 1]}) for at, model in enumerate(models)]


def config(steps, inputs=None, outputs=None, rows=8, more=""):
    lines = ['platform: "ensemble"', f"max_batch_size: {rows}", more]
    lines += [f'input {{ name: "{name}" {rest} }}' for name, rest in (inputs or {"x": FOUR}).items()]
    lines += [f'output {{ name: "{name}" {rest} }}' for name, rest in (outputs or {"y": FOUR}).items()]
    return "\n".join([*lines, "ensemble_scheduling {", *steps, "}"])


def add_ensemble(repository, name, steps, *arguments, **options):
    (repository / name).mkdir(parents=True, exist_ok=True)
    (repository / name / "config.pbtxt").write_text(config(steps, *arguments, **options))
    return repository / name
