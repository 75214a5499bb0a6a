"""DeepSpeed: what its config asks for, and the loss scaling and updates that its engine does itself."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ampdoctor.model.training import Request, Setting
from ampdoctor.probe import sites
from ampdoctor.probe.adapters.config_files import record_config_file
from ampdoctor.probe.loop.scaled_losses import Scaling
from ampdoctor.probe.patching import wrap

if TYPE_CHECKING:
    from ampdoctor.probe.loop.tally import Outcome
    from ampdoctor.probe.session import Session

Func = Callable[..., Any]

_SECTIONS = {"fp16": "float16", "bf16": "bfloat16"}


def _record_config(session: Session, given: object, **facts: Setting) -> None:
    """A framework reads the file first, and later hands DeepSpeed a dict with its `auto` values filled in."""
    earlier = session.journal.latest_request("deepspeed")
    path = record_config_file(session.journal, given)
    config = _parsed(path) if path else given
    if not isinstance(config, Mapping):
        return
    enabled = {name: _value(config, name, "enabled") for name in _SECTIONS}
    settings: dict[str, Setting] = {"config": path, **enabled, "stage": _value(config, "zero_optimization", "stage")}
    request = Request(
        framework="deepspeed",
        precision=next((dtype for name, dtype in _SECTIONS.items() if enabled[name] is True), None),
        site=sites.caller().site,
        argument="config",
        settings=settings | facts,
    )
    if earlier and not path:
        request = replace(request, settings=request.settings | earlier.settings | facts)
    session.journal.write(request)


def _parsed(path: str) -> object:
    try:
        with open(path, encoding="utf-8") as file:
            return json.load(file)
    except ValueError:
        return None


def _value(config: Mapping[str, Any], section: str, key: str) -> Setting:
    values = config.get(section)
    value = values.get(key) if isinstance(values, Mapping) else None
    return value if isinstance(value, str | int | float) else None


def _follow_hf_config(session: Session, module: ModuleType) -> None:
    @wrap(module.HfDeepSpeedConfig, "__init__")
    def _(init: Func, config: Any, config_file_or_dict: Any) -> None:
        with session.shielded():
            _record_config(session, config_file_or_dict)
        init(config, config_file_or_dict)


def _follow_initialize(session: Session, module: ModuleType) -> None:
    @wrap(module, "initialize")
    def _(initialize: Func, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        with session.shielded():
            model = given.get("model")
            config = given.get("config") or given.get("config_params")
            if isinstance(model, torch.nn.Module):
                session.models.add(model)
                partitioned = any(hasattr(weight, "ds_id") for weight in model.parameters())
                from_flag = getattr(given.get("args"), "deepspeed_config", None)
                _record_config(session, config or from_flag, partitioned_at_load=partitioned)
                session.begin_training()
                session.weights.describe()
        with session.optimizers.engine_at_work():
            return initialize(*args, **kwargs)


def _follow_engine(session: Session, module: ModuleType) -> None:
    engine_class = module.DeepSpeedEngine

    def note_loss(engine: Any, loss: Any) -> None:
        # Under `watch`, the engine may have been built before the probe came.
        if session.journal.latest_request("deepspeed") is None:
            _record_config(session, engine.config)
        tracked = session.optimizers.track(engine.basic_optimizer)
        tracked.driven = [weight for weight in engine.module.parameters() if weight.requires_grad]
        if isinstance(loss, torch.Tensor):
            session.backward.scaled_by_engine = Scaling(loss.detach(), _scale_of(engine))

    def backward(function: Func, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if not (session.journal.open and _keeps_copies(engine)):
            return function(engine, loss, *args, **kwargs)
        with session.shielded():
            note_loss(engine, loss)
        with session.optimizers.engine_at_work():
            return function(engine, loss, *args, **kwargs)

    wrap(engine_class, "backward")(backward)
    wrap(engine_class, "scale")(backward)

    # `step` is called for every micro-batch, and calls this when it updates.
    @wrap(engine_class, "_take_model_step")
    def _(take_step: Func, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not (session.journal.open and _keeps_copies(engine)):
            return take_step(engine, *args, **kwargs)
        with session.shielded():
            note_loss(engine, None)
            tracked, scale = session.optimizers.track(engine.basic_optimizer), _scale_of(engine)
            outcome: Outcome = "zero-lr" if tracked.rate_is_zero else "applied"
        with session.noting_errors(), session.optimizers.engine_at_work():
            result = take_step(engine, *args, **kwargs)
        with session.shielded():
            session.tally.attempted(tracked, "skipped" if getattr(engine.optimizer, "overflow", 0) else outcome, scale)
            if session.tally.overflowed_with_finite_loss and scale is not None and engine.dynamic_loss_scale():
                scaler = _scaler_of(engine)
                lowest = getattr(scaler, "min_scale", None) or getattr(scaler, "min_loss_scale", 1)
                scaler.cur_scale = session.scaler.lower_scale(scaler.cur_scale, lowest)
            session.tally.consider_stopping()
        return result


def _keeps_copies(engine: Any) -> bool:
    """In fp32 with no ZeRO, the engine steps the script's optimizer as a plain loop would."""
    inner = getattr(engine, "basic_optimizer", None)
    return isinstance(inner, torch.optim.Optimizer) and engine.optimizer is not inner


def _scaler_of(engine: Any) -> Any:
    optimizer = engine.optimizer
    return getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", None) or optimizer


def _scale_of(engine: Any) -> float | None:
    return float(_scaler_of(engine).cur_scale) if engine.fp16_enabled() else None


HOOKS = {
    "accelerate.utils.deepspeed": _follow_hf_config,
    "deepspeed": _follow_initialize,
    "deepspeed.runtime.engine": _follow_engine,
}
