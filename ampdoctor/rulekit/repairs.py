"""The shared remedies, with the edits that carry them out in the script that ran."""

import ast
from collections.abc import Sequence

from ampdoctor.model.finding import Fix
from ampdoctor.model.intents import Intent
from ampdoctor.model.site import Site
from ampdoctor.model.tensors import HALF_DTYPES, Origin, Parameter
from ampdoctor.model.trace import Trace
from ampdoctor.rulekit import config_lines, edits, remedies, seen
from ampdoctor.rulekit.source_lines import assigned_name, assignment_at, call_at, callee_of, calls_on_line, site_of_node

_UPCAST = (
    "for parameter in {parameters}:\n    if parameter.requires_grad:\n        parameter.data = parameter.data.float()"
)


def device_type(trace: Trace) -> str:
    """The device for `torch.autocast`, as the script spells it."""
    region = next((each for each in trace.autocasts if each.direct), None)
    call = call_at(trace, region.site, "autocast") if region else None
    given = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "device_type")] if call else []
    if given and _is_global(trace, region.site if region else None, given[0]):
        return ast.unparse(given[0]).replace("'", '"')
    if region:
        return f'"{region.device_type}"'
    return '"cpu"' if trace.environment.device == "cpu" else '"cuda"'


def before_training(trace: Trace, template: str) -> Intent | None:
    """Insert code about `{model}`, at a point where the model is final."""
    trainer, adapters = seen.milestone(trace, "trainer-built"), seen.milestone(trace, "adapters-added")
    if trainer and trainer.model_name and not (adapters and adapters.site == trainer.site):
        return edits.insert_before(trainer.site, template.format(model=trainer.model_name))
    if trainer:
        name = assigned_name(trace, trainer.site)
        return edits.insert_after(trainer.site, template.format(model=f"{name}.model")) if name else None
    optimizer = seen.optimizer(trace)
    if optimizer is None or not optimizer.direct:
        return None
    called = seen.milestone(trace, "model-called")
    owners = [
        ast.unparse(call.func.value)
        for call in calls_on_line(trace, optimizer.site)
        if isinstance(call.func, ast.Attribute) and call.func.attr in ("parameters", "named_parameters")
    ]
    name = owners[0] if len(owners) == 1 else called.model_name if called and called.direct else ""
    return edits.insert_before(optimizer.site, template.format(model=name)) if name else None


def set_dtype(trace: Trace, origin: Origin | None, dtype: str) -> Intent | None:
    """Make the line that set a dtype set another."""
    if origin is None:
        return None
    value = f"torch.{dtype}"
    if origin.how in ("checkpoint", "loaded"):
        keyword = remedies.dtype_keyword(trace.setup)
        loaders = ("from_pretrained", "from_config")
        return edits.set_argument(origin.site, keyword, value, of=loaders, aliases=("torch_dtype", "dtype"))
    call = call_at(trace, origin.site, "half", "bfloat16", "to", "type") or call_at(trace, origin.site)
    callee = callee_of(call)
    if call is None or origin.library:
        return None
    if callee in ("half", "bfloat16"):
        method = {"float32": "float", "float16": "half"}.get(dtype, dtype)
        return edits.rewrite(origin.site, f"$receiver.{method}()", of=(callee,))
    if any(keyword.arg == "dtype" for keyword in call.keywords):
        return edits.set_argument(origin.site, "dtype", value, of=(callee,))
    if callee in ("to", "type") and call.args:
        return edits.set_argument(origin.site, "dtype", value, of=(callee,), position=min(len(call.args), 2) - 1)
    return None


def load_in_fp32(trace: Trace, origins: Sequence[Origin | None]) -> Fix:
    fix = remedies.load_in_fp32(trace.setup)
    if all(origin and origin.how not in ("checkpoint", "loaded") for origin in origins):
        fix = Fix("keep the weights in fp32", "Leave them as float32 (`.float()`), and let autocast do the casting.")
    return edits.edited(fix, *dict.fromkeys(set_dtype(trace, origin, "float32") for origin in origins))


def upcast_trainable(trace: Trace) -> Fix:
    code = _UPCAST.format(parameters="{model}.parameters()")
    return edits.edited(remedies.upcast_trainable(trace.setup), before_training(trace, code))


def train_adapters(trace: Trace) -> Fix:
    load = seen.quantized_load(trace)
    task = ', task_type="CAUSAL_LM"' if load and load.causal else ""
    code = (
        "$target = prepare_model_for_kbit_training($target, use_gradient_checkpointing=False)\n"
        f'$target = get_peft_model($target, LoraConfig(target_modules="all-linear"{task}))'
    )
    imports = "from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training"
    return edits.edited(
        remedies.train_adapters(trace.setup), edits.insert_after(load.site if load else None, code, imports)
    )


def fp32_master_weights(trace: Trace, parameters: Sequence[Parameter]) -> tuple[Fix, ...]:
    """The ways to get these 16-bit trainable parameters into fp32, best first."""
    setup = trace.setup
    if setup.quantization and not setup.adapters and any(each.quantized for each in trace.parameters):
        frozen_base = all(not each.trainable for each in trace.parameters if each.origin and each.origin.library)
        if not frozen_base:
            return (train_adapters(trace),)
    if trace.request and str(trace.request.settings.get("precision")).endswith("16-true"):
        mixed = Fix("use mixed precision", f"Use {remedies.precision_setting(setup, setup.precision or 'bfloat16')}.")
        return (edits.edited(mixed, *tell_framework(trace, setup.precision)),)
    origins = [origin for origin, _ in seen.by_origin(parameters)]
    at_source = load_in_fp32(trace, origins)
    # Widening at the source would also widen the frozen weights that were set there.
    frozen = sum(each.size for each in trace.parameters if not each.trainable and each.origin in origins)
    if frozen > sum(each.size for each in parameters) or not at_source.intents:
        upcast = upcast_trainable(trace)
        is_enough = setup.adapters and (upcast.intents or setup.quantization)
        return (upcast,) if is_enough else (upcast, at_source)
    return at_source, upcast_trainable(trace)


def tell_framework(trace: Trace, dtype: str | None) -> list[Intent | None]:
    """Every place that names a precision must name the new one."""
    flag = {"float16": "fp16", "bfloat16": "bf16"}.get(dtype or "")
    in_files = [*_tell_deepspeed(trace, flag), *_tell_launcher(trace, flag)]
    return in_files if config_lines.of_precision(trace) else [*_tell_script(trace, flag), *in_files]


def _tell_deepspeed(trace: Trace, flag: str | None) -> list[Intent | None]:
    request = seen.deepspeed(trace)
    settings = request.settings if request else {}
    site = Site(path=str(settings["config"]), line=1) if settings.get("config") else None
    wrong = [
        name for name in ("fp16", "bf16") if request and (settings.get(name) or False) not in ("auto", name == flag)
    ]
    return [edits.set_key(site, (name, "enabled"), name == flag) for name in wrong]


def _tell_launcher(trace: Trace, flag: str | None) -> list[Intent | None]:
    site = config_lines.of_launcher(trace, trace.setup.precision) if trace.setup.precision else None
    return [edits.set_key(site, ("mixed_precision",), flag or "no")] if site else []


def _tell_script(trace: Trace, flag: str | None) -> list[Intent | None]:
    request = trace.request
    if request and request.framework in ("trainer", "trl"):
        changed = [name for name in ("fp16", "bf16") if bool(request.settings.get(name)) != (name == flag)]
        # TRL turns bf16 on when fp16 is off.
        changed += ["bf16"] if request.framework == "trl" and not flag and "bf16" not in changed else []
        return [edits.set_argument(request.site, name, str(name == flag)) for name in changed]
    if request and request.framework == "accelerate":
        return [edits.set_argument(request.site, "mixed_precision", f'"{flag or "no"}"')]
    if request and request.framework == "lightning":
        value = f"{flag.removeprefix('fp')}-mixed" if flag else "32-true"
        return [edits.set_argument(request.site, "precision", f'"{value}"')]
    return [] if request else [None]


def ask_for(trace: Trace, dtype: str | None) -> list[Intent | None]:
    """Change the mixed precision that the script asks for. None switches it off."""
    regions = list(dict.fromkeys(each.site for each in trace.autocasts if each.direct and each.asked))
    if trace.request and (trace.request.precision or not regions):
        return tell_framework(trace, dtype)
    if not regions:
        return [None]
    wanted = [
        edits.set_argument(site, "dtype", f"torch.{dtype}", of=("autocast",), position=1)
        if dtype
        else edits.set_argument(site, "enabled", "False", of=("autocast",))
        for site in regions
    ]
    scales = dtype == "float16"
    scalers = dict.fromkeys(each.site for each in trace.scalers if each.direct and each.asked != scales)
    return wanted + [edits.set_argument(site, "enabled", str(scales), of=("GradScaler",)) for site in scalers]


def _weights_as(trace: Trace, dtype: str, unwanted: Sequence[str]) -> list[Intent | None]:
    """Weights that stay in the old 16-bit dtype would keep the old problem."""
    stored = [
        each for each in trace.parameters if each.dtype in unwanted and each.origin and not each.origin.in_forward
    ]
    return list(dict.fromkeys(set_dtype(trace, origin, dtype) for origin, _ in seen.by_origin(stored)))


def switch_to_bf16(trace: Trace) -> tuple[Fix, ...]:
    """Nothing on a GPU that lacks bf16."""
    if trace.setup.lacks_bf16:
        return ()
    mixed = trace.setup.precision is not None
    wanted = [*(ask_for(trace, "bfloat16") if mixed else []), *_weights_as(trace, "bfloat16", ["float16"])]
    return (edits.edited(remedies.switch_to_bf16(trace.setup), *wanted),)


def switch_to_fp16(trace: Trace) -> Fix:
    wanted = [*ask_for(trace, "float16"), *_weights_as(trace, "float32", ["bfloat16"])]
    return edits.edited(remedies.switch_to_fp16(trace.setup), *wanted)


def train_in_fp32(trace: Trace) -> Fix:
    wanted = [*(ask_for(trace, None) if trace.setup.precision else []), *_weights_as(trace, "float32", HALF_DTYPES)]
    if (load := seen.quantized_load(trace)) and load.compute_dtype in HALF_DTYPES:
        wanted.append(edits.set_argument(load.quantization_site, "bnb_4bit_compute_dtype", "torch.float32"))
    return edits.edited(remedies.train_in_fp32(trace.setup), *wanted)


def enable_autocast(trace: Trace, dtype: str, site: Site | None) -> Fix:
    dtype = "float16" if trace.setup.lacks_bf16 else dtype
    fix = remedies.enable_autocast(trace.setup, dtype)
    if trace.request and not trace.request.precision:
        return edits.edited(fix, *ask_for(trace, dtype))
    return edits.edited(fix, edits.wrap(site, f"torch.autocast({device_type(trace)}, dtype=torch.{dtype})"))


def cast_argument(trace: Trace, site: Site | None, position: int, cast: str) -> Intent | None:
    """Append a cast, such as `.float()`, to a positional argument of the call at the site."""
    call = call_at(trace, site)
    if call is None or len(call.args) <= position or any(isinstance(each, ast.Starred) for each in call.args):
        return None
    return edits.set_argument(site, "input", f"$value{cast}", position=position)


def cast_assigned_value(trace: Trace, site: Site | None) -> Intent | None:
    """For `destination[index] = source`."""
    statement = assignment_at(trace, site)
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    if site is None or not isinstance(statement, ast.Assign) or not isinstance(target, ast.Subscript):
        return None
    cast = f".to({ast.unparse(target.value)}.dtype)"
    if isinstance(statement.value, ast.Call | ast.BinOp):
        return edits.rewrite(site_of_node(site.path, statement.value), f"$call{cast}", of=())
    if isinstance(statement.value, ast.Name):
        return edits.insert_before(site, f"{statement.value.id} = {statement.value.id}{cast}")
    return None


def compute_in_fp32(trace: Trace, what: str, site: Site | None, *, under_autocast: bool) -> Fix:
    call = call_at(trace, site)
    is_method = call and isinstance(call.func, ast.Attribute) and not call.args
    tensors = [
        position
        for position, argument in enumerate(call.args if call else [])
        if not isinstance(argument, ast.Constant | ast.UnaryOp | ast.Tuple | ast.List)
    ]
    casts = [cast_argument(trace, site, position, ".float()") for position in tensors[:2]] or [None]
    if is_method:
        casts = [edits.rewrite(site, f"$receiver.float().{callee_of(call)}($arguments)", of=(callee_of(call),))]
    outside = [edits.wrap(site, f"torch.autocast({device_type(trace)}, enabled=False)")] if under_autocast else []
    return edits.edited(remedies.compute_in_fp32(what), *casts, *outside)


def _is_global(trace: Trace, site: Site | None, expression: ast.expr) -> bool:
    """Whether it can be written anywhere in the file."""
    source = trace.sources.get(site.path, "") if site else ""
    names = [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]
    return all(f"\n{name} =" in source for name in names)
