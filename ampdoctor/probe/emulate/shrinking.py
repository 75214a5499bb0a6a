"""`--shrink`: fewer layers, smaller batches and less accumulation, where a framework owns these settings."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ampdoctor.probe.emulate.listener import Listener
from ampdoctor.probe.imports import when_imported
from ampdoctor.probe.patching import wrap

Func = Callable[..., Any]

LAYERS = 2
ACCUMULATION = 2
_DEPTHS = """
    decoder_layers depth encoder_layers n_layer n_layers num_decoder_layers num_encoder_layers num_hidden_layers
    num_layers
""".split()  # noqa: SIM905
# Their losses compare the rows of a batch with each other.
_NEED_PAIRS = {"KTOConfig", "SentenceTransformerTrainingArguments"}


def cut_config(config: Any, listener: Listener) -> None:
    """Cut a transformers config, and those nested in it, in place."""
    settings = vars(config)
    for name in _DEPTHS:
        depth = settings.get(name)
        if isinstance(depth, int) and depth > LAYERS:
            listener.changed(f"{config.model_type or 'the model'}: {name} cut from {depth} to {LAYERS}")
            for other, value in settings.items():
                if "layer" in other and isinstance(value, list | tuple) and len(value) == depth:
                    settings[other] = value[:LAYERS]
            settings[name] = LAYERS
    for value in settings.values():
        if hasattr(value, "model_type"):
            cut_config(value, listener)


def cut_layers(modeling: ModuleType, listener: Listener) -> None:
    @wrap(modeling.PreTrainedModel, "__init__")
    def _(init: Func, model: object, config: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(config, "model_type"):
            cut_config(config, listener)
        init(model, config, *args, **kwargs)


def cut_batches(listener: Listener) -> None:
    def cut(settings: dict[str, Any], name: str, most: int) -> None:
        value = settings.get(name)
        if isinstance(value, int) and value > most:
            listener.changed(f"{name} cut from {value} to {most}")
            settings[name] = most

    def trainer(module: ModuleType) -> None:
        @wrap(module.TrainingArguments, "__post_init__")
        def _(finish: Func, arguments: Any) -> None:
            # A trainer that samples groups of answers needs its batches to divide by the group.
            if not hasattr(arguments, "num_generations"):
                rows = 2 if type(arguments).__name__ in _NEED_PAIRS else 1
                cut(vars(arguments), "per_device_train_batch_size", rows)
                cut(vars(arguments), "per_device_eval_batch_size", rows)
                cut(vars(arguments), "gradient_accumulation_steps", ACCUMULATION)
            finish(arguments)

    def cut_keyword(owner: type, name: str) -> None:
        @wrap(owner, "__init__")
        def _(init: Func, *args: Any, **kwargs: Any) -> None:
            cut(kwargs, name, ACCUMULATION)
            init(*args, **kwargs)

    when_imported("transformers.training_args", trainer)
    when_imported("accelerate.accelerator", lambda m: cut_keyword(m.Accelerator, "gradient_accumulation_steps"))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.trainer.trainer", lambda m: cut_keyword(m.Trainer, "accumulate_grad_batches"))
