"""transformers, and TRL through it: loaded models, training arguments and callbacks."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ampdoctor.model.setup import Quantization
from ampdoctor.model.site import Site
from ampdoctor.model.tensors import Origin
from ampdoctor.model.training import Callback, Load, Milestone, Request
from ampdoctor.probe import sites
from ampdoctor.probe.ops.tags import set_origin
from ampdoctor.probe.patching import wrap
from ampdoctor.probe.values import dtype_name

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session

_SETTINGS = (
    "fp16", "bf16", "tf32", "fp16_full_eval", "bf16_full_eval", "use_cpu", "gradient_checkpointing",
    "activation_checkpointing", "learning_rate", "max_length", "max_seq_length", "optim", "deepspeed",
)  # fmt: skip


def _follow_models(session: Session, module: ModuleType) -> None:
    def load(function: Callable[..., Any], model_class: type, *args: Any, **kwargs: Any) -> Any:
        caller = sites.caller()
        asked = _asked_dtype(caller, kwargs)
        model = function(model_class, *args, **kwargs)
        with session.shielded():
            _describe_load(session, model[0] if isinstance(model, tuple) else model, caller, asked)
        return model

    wrap(module.PreTrainedModel, "from_pretrained")(load)
    wrap(module.PreTrainedModel, "_from_config")(load)

    @wrap(module.PreTrainedModel, "gradient_checkpointing_enable")
    def _(enable: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with session.shielded():
            caller = sites.caller()
            direct = caller.call in ("", "gradient_checkpointing_enable")
            session.journal.write_once(Milestone(kind="checkpointing-enabled", site=caller.site, direct=direct))
        return enable(*args, **kwargs)


def _follow_auto_classes(session: Session, module: ModuleType) -> None:
    """An auto class passes the checkpoint's dtype on as if it had been asked for."""

    @wrap(module._BaseAutoModelClass, "from_pretrained")
    def _(load: Callable[..., Any], auto_class: type, *args: Any, **kwargs: Any) -> Any:
        site = sites.caller().site
        _asked_of_auto_class[site] = kwargs.get("dtype", kwargs.get("torch_dtype"))
        try:
            return load(auto_class, *args, **kwargs)
        finally:
            _asked_of_auto_class.pop(site, None)


_asked_of_auto_class: dict[Site | None, object] = {}
_quantization_sites: list[Site | None] = []


def _asked_dtype(caller: sites.Caller, kwargs: dict[str, Any]) -> str | None:
    asked = _asked_of_auto_class.get(caller.site, kwargs.get("dtype", kwargs.get("torch_dtype")))
    return None if asked in (None, "auto") else dtype_name(asked)


def _describe_load(session: Session, model: Any, caller: sites.Caller, asked: str | None) -> None:
    """Weights are converted on other threads, or not at all, so no op shows where their dtype came from."""
    from_checkpoint = asked is None and caller.call != "from_config"
    origin = Origin(
        how="checkpoint" if from_checkpoint else "loaded", site=caller.site, call=caller.call, library="transformers"
    )
    for tensor in [*model.parameters(), *model.buffers()]:
        set_origin(tensor, origin)
    if not session.models.thread.calls:
        session.models.add(model)
    four_bit, eight_bit = (getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
    quantization: Quantization | None = "4bit" if four_bit else "8bit" if eight_bit else None
    compute = getattr(getattr(model.config, "quantization_config", None), "bnb_4bit_compute_dtype", None)
    session.journal.write(
        Load(
            site=caller.site,
            call=caller.call or "from_pretrained",
            source=str(getattr(model, "name_or_path", "")),
            quantization=quantization,
            compute_dtype=dtype_name(compute) if four_bit and isinstance(compute, torch.dtype) else None,
            quantization_site=_quantization_sites[-1] if quantization and _quantization_sites else None,
            attention=getattr(model.config, "_attn_implementation", None),
            causal=type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")),
        )
    )


def _follow_quantization(session: Session, module: ModuleType) -> None:
    @wrap(module.BitsAndBytesConfig, "post_init")
    def _(check: Callable[..., None], config: Any) -> None:
        if (caller := sites.caller()).call == "__init__":
            _quantization_sites[:] = [caller.site]
        check(config)


def _request_of(arguments: Any) -> Request:
    settings = {name: getattr(arguments, name, None) for name in _SETTINGS}
    from_trl = any(base.__module__.startswith("trl.") for base in type(arguments).__mro__)
    return Request(
        framework="trl" if from_trl else "trainer",
        precision="float16" if arguments.fp16 else "bfloat16" if arguments.bf16 else None,
        site=sites.caller().site,
        argument="fp16" if arguments.fp16 else "bf16",
        settings={name: value for name, value in settings.items() if isinstance(value, str | int | float)},
    )


def _has_request(session: Session) -> bool:
    return bool(session.journal.latest_request("trainer") or session.journal.latest_request("trl"))


def _follow_arguments(session: Session, module: ModuleType) -> None:
    @wrap(module.TrainingArguments, "__post_init__")
    def _(finish: Callable[..., None], arguments: Any) -> None:
        with session.shielded():
            # A trainer that copies its arguments into a class of its own is not where they were chosen.
            if not _has_request(session) or sites.caller().call not in ("__init__", "train"):
                session.journal.write(_request_of(arguments))
        finish(arguments)


def _follow_trainer(session: Session, module: ModuleType) -> None:
    @wrap(module.Trainer, "__init__")
    def _(init: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        with session.shielded():
            caller = sites.caller()
            model = args[0] if args else kwargs.get("model")
            name = ""
            if isinstance(model, torch.nn.Module):
                session.models.add(model)
                name = sites.name_of(model, caller.frame)
            session.journal.write_once(Milestone(kind="trainer-built", site=caller.site, model_name=name))
        init(trainer, *args, **kwargs)

    # Under `watch`, the trainer may have been built before the probe came.
    @wrap(module.Trainer, "train")
    def _(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with session.shielded():
            if not _has_request(session):
                session.journal.write(_request_of(trainer.args))
        return train(trainer, *args, **kwargs)


def _follow_callbacks(session: Session, module: ModuleType) -> None:
    events = tuple(name for name in vars(module.TrainerCallback) if name.startswith("on_"))

    @wrap(module.CallbackHandler, "add_callback")
    def _(add: Callable[..., None], handler: Any, callback: Any) -> None:
        with session.shielded():
            owner = callback if isinstance(callback, type) else type(callback)
            for name in dir(owner):
                if (
                    name.startswith("on_")
                    and name not in events
                    and (site := sites.definition_of(getattr(owner, name)))
                ):
                    session.journal.write_once(Callback(owner=owner.__name__, method=name, site=site, events=events))
        add(handler, callback)


HOOKS = {
    "transformers.modeling_utils": _follow_models,
    "transformers.models.auto.auto_factory": _follow_auto_classes,
    "transformers.utils.quantization_config": _follow_quantization,
    "transformers.training_args": _follow_arguments,
    "transformers.trainer": _follow_trainer,
    "transformers.trainer_callback": _follow_callbacks,
}
