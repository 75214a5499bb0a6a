"""Reads the numbers in a training log."""

import re
from collections.abc import Iterator

from ampdoctor.model.failure import TrainingLog
from ampdoctor.pastes.tables import NUMBER, table_cells, with_rows_restored

_METRIC = (
    r"(loss[ _]?scale|grad(?:ient)?[ _-]?norm|gnorm|loss(?:_step|_epoch)?|scale)"
    r"(?:\(\w{0,9}\))?(['\"]?(?:\s{1,2}| {0,40})[:=]\s{0,24}"
    r"| (?:is|of|stays|becomes|drops|goes)(?: at| to| always)? |[ \t]{1,9})"
    rf"['\"]?(?:tensor\(\[?)?({NUMBER})"
)
_SKIP = (
    r"overflow!|overflow detected|gradient overflow\.|overflow on iteration|overflow, skipping"
    r"|reducing dynamic loss scale"
)
_NEW_SCALE = (
    rf"(?:reducing\s+to|(?:reducing|setting)\s+loss\s+scale\s+to:?|loss\s+scale\s+from\s+{NUMBER}\s+to)\s+({NUMBER})"
)
_EVALUATION = ("eval", "val", "valid", "validation", "test", "dev")
_TRAINING = ("train", "training", "step", "total", "avr", "avg", "mean", "lm", "batch", "running", "current")
_NOT_MEASURED = ("best", "min", "max", "init", "initial", "lowest", "prev", "last")


def read_log(text: str) -> TrainingLog:
    text = text.lower()
    if "loss" not in text and "norm" not in text and "scale" not in text:
        return TrainingLog()
    text = with_rows_restored(text)
    readings = [*_metrics(text), *_printed_tensors(text), *_table_metrics(text), *_new_scales(text)]
    readings.sort(key=lambda reading: reading[0])
    skips = [found.start() for found in re.finditer(_SKIP, text)] if "overflow" in text else []
    last_loss = max((at for at, series, _ in readings if series == "loss"), default=-1)

    def values(name: str) -> tuple[float, ...]:
        return tuple(value for _, series, value in readings if series == name)

    return TrainingLog(
        loss=values("loss"),
        eval_loss=values("eval_loss"),
        grad_norm=values("grad_norm"),
        loss_scale=values("loss_scale"),
        skips=len(skips),
        ends_skipping=bool(skips) and skips[-1] > last_loss,
    )


def _metrics(text: str) -> Iterator[tuple[int, str, float]]:
    """`loss 2.1` counts only where there is no `loss: 2.1`, since next to a log it is prose."""
    readings = []
    for found in re.finditer(_METRIC, text):
        name, separator, value = found[1], found[2], float(found[3])
        before = text[max(0, found.start() - 80) : found.start()].rpartition("\n")[2]
        after = text[found.end() : found.end() + 12]
        is_code = separator == " = " and found[3] in ("0", "0.", "0.0") and not re.search(r"\d", before)
        # Older Lightning shows NaN until its first step ends.
        is_placeholder = after.startswith(", v_num") and (" 0/" in before or " 0%" in before)
        # Trainer's closing summary is 0 after resuming a finished run.
        is_summary = value == 0 and before.endswith("train_") and "train_runtime" in text
        if is_code or is_placeholder or is_summary or after.startswith(("%", "/", "it")):
            continue
        is_marked = ":" in separator or "=" in separator or after.lstrip().startswith("|")
        series = _series(name, before, value)
        if series and (is_marked or name != "scale" or "loss" in before):
            readings.append((found.start(), series, value, is_marked))
    marked = {series for _, series, _, is_marked in readings if is_marked}
    return ((at, series, value) for at, series, value, is_marked in readings if is_marked or series not in marked)


def _printed_tensors(text: str) -> Iterator[tuple[int, str, float]]:
    """`print(loss)`, with no label."""
    if "grad_fn=<" in text:
        for found in re.finditer(rf"(?m)^[\d ]{{0,12}}tensor\(({NUMBER}),[^\n]{{0,80}}grad_fn=<", text):
            yield found.start(), "loss", float(found[1])


def _series(name: str, before: str, value: float) -> str:
    """Which series a metric belongs to, by its name and the word before it."""
    joined = before[-1:] in ("_", "/", "-", ".") or before[-1:].isalpha()
    word = (re.findall(r"[a-z]+", before[-24:]) or [""])[-1] if joined or re.search(r"[a-z] $", before) else ""
    if word in _NOT_MEASURED or re.search(r"(?:best|min)_\w*$", before):
        return ""
    if "norm" in name:
        return "" if word == "clip" else "grad_norm"
    if "scale" in name:
        is_scalers = name != "scale" or not joined or word in ("get", "grad", "scaler", "amp", "cur")
        # 0 is DeepSpeed's setting for a dynamic scale, and a scaler's own values are powers of two.
        return "loss_scale" if is_scalers and value > 0 and (name != "scale" or _is_power_of_two(value)) else ""
    if word in _EVALUATION:
        return "eval_loss"
    # One term of a loss may well be 0, but never NaN.
    return "loss" if not joined or word in _TRAINING or value != value else ""


def _is_power_of_two(value: float) -> bool:
    return value.hex().startswith("0x1.0000000000000p")


def _new_scales(text: str) -> Iterator[tuple[int, str, float]]:
    if "reducing" in text or "loss scale to" in text:
        for found in re.finditer(_NEW_SCALE, text):
            yield found.start(), "loss_scale", float(found[1])


def _table_metrics(text: str) -> Iterator[tuple[int, str, float]]:
    for at, column, value in table_cells(text):
        name = "loss" if column.endswith("loss") else column
        if name in ("loss", "grad_norm") and (series := _series(name, column.removesuffix(name), value)):
            yield at, series, value
