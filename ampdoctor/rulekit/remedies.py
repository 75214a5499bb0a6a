"""Fixes and warnings that several rules share, spelled for the user's framework and library versions."""

from itertools import takewhile

from ampdoctor.model.finding import Fix
from ampdoctor.model.setup import Setup
from ampdoctor.rulekit.rule import Harmful

AUTOCAST_OUTSIDE_THE_LOOP = (
    r"autocast\([^\n]{0,80}:\s{0,40}(?:\w{1,40} = )?(?:\w{0,40}\.(?:train|fit)\(|for (?:epoch|step|batch|i\b|_ |x, y))"
    r"|wrap\w{0,5} [^\n]{0,30}(?:train|loop)[^\n]{0,30}autocast"
)
AUTOCAST_ROUND_TRAINING = Harmful(
    "wrapping `trainer.train()` or the whole loop in `torch.autocast`. Autocast caches its 16-bit copies of the "
    "weights until the block ends, so the forward pass never sees an update and the loss stalls or wanders.",
    sign=rf"{AUTOCAST_OUTSIDE_THE_LOOP}|(?:use|used|using|added|tried) `?with torch\.[a-z.]{{0,9}}autocast",
)
HALVE_THE_MODEL = Harmful(
    "calling `.half()` on the whole model. Trainable fp16 weights crash GradScaler, and turn to NaN under Adam "
    "without it.",
    sign=r"model\.half\(\)",
)
CAST_GRADIENTS = Harmful(
    "casting `.grad` by hand or in a callback. A gradient must have its parameter's dtype; Trainer has no "
    "`on_backward_end` hook, and `on_pre_optimizer_step` fires after the gradients are unscaled.",
    sign=r"on_backward_end|\.grad(?:\.data)?\.(?:float\(\)|to\(|half\(\))",
)
FORCE_LOSS_GRADIENT = Harmful(
    "setting `loss.requires_grad = True`. The error goes away, and nothing trains.",
    sign=r"loss\.requires_grad(?:\s?=\s?true|_\()|variable\(loss",
)


def version_of(setup: Setup, library: str) -> tuple[int, ...] | None:
    """The release numbers. `packaging` would cost `explain` too much of its start-up time."""
    parts = takewhile(str.isdecimal, setup.versions.get(library, "").partition("+")[0].split("."))
    return tuple(map(int, parts)) or None


def dtype_keyword(setup: Setup) -> str:
    """The argument of `from_pretrained` that sets the dtype."""
    version = version_of(setup, "transformers")
    return "torch_dtype" if version and version < (4, 56) else "dtype"


def load_as(setup: Setup, dtype: str) -> str:
    older = "" if version_of(setup, "transformers") else " (`torch_dtype=` before transformers 4.56)"
    return f"`{dtype_keyword(setup)}=torch.{dtype}` to `from_pretrained`{older}"


def precision_setting(setup: Setup, dtype: str) -> str:
    """How to ask this framework for mixed precision in `float16` or `bfloat16`."""
    on, off = ("bf16", "fp16") if dtype == "bfloat16" else ("fp16", "bf16")
    flags = f"`{on}=True, {off}=False`"
    autocast = f'`torch.autocast("cuda", dtype=torch.{dtype})` round the forward pass, ' + (
        "with no GradScaler" if dtype == "bfloat16" else "with a GradScaler"
    )
    return {
        "trainer": f"{flags} in `TrainingArguments`",
        "trl": f"{flags} in the trainer's config",
        "accelerate": f'`Accelerator(mixed_precision="{on}")`, or `--mixed_precision {on}`',
        "lightning": f'`Trainer(precision="{on.removeprefix("fp")}-mixed")`',
        "deepspeed": f'`"{on}": {{"enabled": true}}` in the DeepSpeed config, with `{off}` disabled',
        "loop": autocast,
        None: f"{flags} with Trainer; in your own loop, {autocast}",
    }[setup.framework]


def load_in_fp32(setup: Setup) -> Fix:
    return Fix(
        "load the weights in fp32",
        f"Pass {load_as(setup, 'float32')}, and remove any `.half()`; for your own model, call `model.float()`. "
        "Autocast still computes in 16 bits.",
    )


def upcast_trainable(setup: Setup) -> Fix:
    after = "`get_peft_model`" if setup.adapters else "freezing"
    return Fix(
        "keep the trainable parameters in fp32",
        f"After {after} and before building the optimizer, run "
        "`for p in model.parameters(): p.data = p.data.float() if p.requires_grad else p.data`. "
        "Only they need float32: frozen weights may stay as they are.",
    )


def train_adapters(setup: Setup) -> Fix:
    return Fix(
        "freeze the quantized model and train LoRA adapters",
        "Call `model = prepare_model_for_kbit_training(model)` and then "
        '`model = get_peft_model(model, LoraConfig(target_modules="all-linear"))`, before building the '
        f"{'trainer' if setup.framework in ('trainer', 'trl') else 'optimizer'}. "
        "The adapters are float32 (fp32), and the rest stays frozen.",
        unsafe=True,
    )


def fp32_master_weights(setup: Setup) -> tuple[Fix, ...]:
    """The ways to get 16-bit trainable parameters into fp32 that suit this model, best first."""
    if setup.adapters:
        return (upcast_trainable(setup),)
    if setup.quantization:
        return (train_adapters(setup),)
    return load_in_fp32(setup), upcast_trainable(setup)


def switch_to_bf16(setup: Setup) -> Fix:
    needs = "" if setup.capability else " It needs an Ampere or newer GPU."
    return Fix(
        "train in bf16",
        f"Use {precision_setting(setup, 'bfloat16')}. bfloat16 has the range of float32 and needs no loss "
        f"scaling.{needs}",
    )


def bf16_if_supported(setup: Setup) -> tuple[Fix, ...]:
    """Nothing on a GPU that lacks bf16."""
    return () if setup.lacks_bf16 else (switch_to_bf16(setup),)


def switch_to_fp16(setup: Setup) -> Fix:
    return Fix(
        "train in fp16, with fp32 trainable weights",
        f"Use {precision_setting(setup, 'float16')}. Keep the trainable weights in float32, and watch for NaN if "
        "the model was pretrained in bf16.",
    )


def train_in_fp32(setup: Setup) -> Fix:
    flags = "`fp16=False` and `bf16=False`"
    setting = {
        "accelerate": '`mixed_precision="no"`',
        "lightning": '`precision="32-true"`',
        "deepspeed": '`"fp16": {"enabled": false}` in the DeepSpeed config',
        "loop": "`enabled=False` on autocast and on GradScaler",
    }.get(setup.framework or "", flags)
    weights = (
        "set `bnb_4bit_compute_dtype=torch.float32`" if setup.quantization == "4bit" else "keep the weights in float32"
    )
    return Fix("train in fp32", f"Set {setting}, and {weights}. It is slower and takes more memory.")


def enable_autocast(setup: Setup, dtype: str) -> Fix:
    if setup.lacks_bf16:
        dtype = "float16"
    return Fix("run the forward pass under autocast", f"Use {precision_setting(setup, dtype)}.")


def compute_in_fp32(what: str) -> Fix:
    return Fix(
        f"run {what} in fp32",
        'Put it in `with torch.autocast("cuda", enabled=False):` and call `.float()` on its inputs there, so that it '
        "computes in float32.",
    )


def repair_cuda() -> Fix:
    return Fix(
        "make the GPU visible, if there is one",
        "If `torch.cuda.is_available()` is False, check `nvidia-smi`, the driver and `CUDA_VISIBLE_DEVICES`, and "
        "install a CUDA build of torch in place of a `+cpu` one.",
    )


def enable_input_gradients() -> Fix:
    return Fix(
        "make the checkpointed blocks' inputs require gradients",
        "Call `model.enable_input_require_grads()` before `get_peft_model`; on your own model, call "
        "`.requires_grad_()` on the embeddings' output.",
    )


def float_quant_storage(setup: Setup) -> Fix:
    dtype = "float16" if setup.lacks_bf16 or setup.precision == "float16" else "bfloat16"
    return Fix(
        "store the 4-bit weights in the same dtype as the model",
        f"Set `bnb_4bit_quant_storage=torch.{dtype}` in `BitsAndBytesConfig`, and pass {load_as(setup, dtype)}.",
    )


def find_first_nonfinite(setup: Setup) -> Fix:
    unhide = (
        "Set `logging_nan_inf_filter=False`, so that Trainer logs the true loss. "
        if setup.framework in (None, "trainer", "trl")
        else ""
    )
    return Fix(
        "find the first non-finite tensor",
        f"{unhide}`ampdoctor check` names the first layer that gives NaN or inf. If fp32 fails too, look at the "
        "learning rate, the data, and rows whose labels are all -100 after truncation to `max_length`.",
    )


def leave_8bit() -> Fix:
    return Fix(
        "use 4-bit or unquantized LoRA in place of 8-bit",
        "Replace `load_in_8bit=True` with `load_in_4bit=True`, or load the model in 16-bit if it fits.",
        unsafe=True,
    )
