"""One error message at a time: with its type, bare, and in a sentence."""

import pytest

from ampdoctor.workflows.explain import explain

SAME_INDEX = "Tensors of the same index must be on the same device and the same dtype except `step` tensors"
MISMATCH = "Please correct the following DeepSpeed config values that mismatch TrainingArguments values:\n"
RECOMPUTED = (
    "torch.utils.checkpoint: Recomputed values for the following tensors have different metadata than during the "
    "forward pass.\ntensor at position 4:\n"
    "saved metadata: {{'shape': torch.Size([8]), 'dtype': torch.bfloat16, 'device': device(type='cuda', index=0)}}\n"
    "recomputed metadata: {{'shape': torch.Size([{}]), 'dtype': torch.{}, 'device': device(type='cuda', index=0)}}"
)
MESSAGES = {
    "forward-dtype-mismatch": [
        "mat1 and mat2 must have the same dtype",
        "mat1 and mat2 must have the same dtype, but got Float and Half",
        "expected mat1 and mat2 to have the same dtype, but got: float != struct c10::BFloat16",
        "expected scalar type Float but found BFloat16",
        "Expected object of scalar type Half but got scalar type Float for argument #2 'mat2'",
        "mixed dtype (CPU): expect parameter to have scalar type of Float",
        "Input type (torch.cuda.FloatTensor) and weight type (CUDABFloat16Type) should be the same",
        "Input type (float) and bias type (struct c10::Half) should be the same",
    ],
    "float64-input": [
        "mat1 and mat2 must have the same dtype, but got Double and BFloat16",
        "Found dtype Double but expected Float",
        "Input type (torch.cuda.DoubleTensor) and weight type (torch.cuda.FloatTensor) should be the same",
    ],
    "fp16-params-with-scaler": ["Attempting to unscale FP16 gradients."],
    "bf16-params-with-scaler": ["\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'"],
    "bf16-unsupported-gpu": [
        "Your setup doesn't support bf16/gpu. You need torch>=1.10, using Ampere GPU with cuda>=11.0",
        "Your setup doesn't support bf16/gpu. You need to assign use_cpu if you want to train the model on CPU.",
        "Current CUDA Device does not support bfloat16. Please switch dtype to float16.",
        "bf16 mixed precision requires a supported device.",
        "bf16 mixed precision requires PyTorch >= 1.10 and a supported device.",
        "Type bf16 is not supported on your device.",
        "ptxas /tmp/a.ptx, line 51; error   : Feature '.bf16' requires .target sm_80 or higher",
    ],
    "loss-scale-collapse": [
        "Current loss scale already at minimum - cannot decrease scale anymore. Exiting run.",
        "Minimum loss scale reached (0.0001). Your loss is probably exploding.",
    ],
    "checkpointing-blocks-grads": ["element 0 of tensors does not require grad and does not have a grad_fn"],
    "optimizer-without-grads": [
        "No inf checks were recorded for this optimizer.",
        "No inf checks were recorded prior to update.",
    ],
    "fp16-unsupported-device": [
        "fp16 mixed precision requires a GPU (not 'mps').",
        "FP16 Mixed precision training with AMP or APEX (`--fp16`) can only be used on CUDA devices.",
        "fp16 mixed precision is not supported on 'tpu'.",
        "Type fp16 is not supported on your device.",
    ],
    "bce-under-autocast": ["torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."],
    "missing-half-kernel": [
        "\"ms_deform_attn_forward_cuda\" not implemented for 'Half'",
        "\"triu_tril_cuda_template\" not implemented for 'BFloat16'",
        "\"linalg_svd_cpu\" not implemented for 'Half'",
        "cuFFT doesn't support tensor of type: BFloat16",
        "Unsupported dtype BFloat16",
        "linalg.inv: Low precision dtypes not supported. Got Half",
    ],
    "flash-attention-needs-half": ["FlashAttention only support fp16 and bf16 data type"],
    "fsdp-mixed-dtypes": [
        "Must flatten tensors with uniform dtype but got torch.bfloat16 and torch.float32",
        "Cannot flatten integer dtype tensors",
        "FSDP expects uniform original parameter dtype but got {torch.float32, torch.bfloat16}",
        "FSDP reduce-scatter expects uniform gradient dtype but got {torch.float32, torch.bfloat16}",
    ],
    "zero3-mixed-dtypes": [
        "output tensor must have the same type as input tensor",
        "fp16 is enabled but the following parameters have dtype that is not fp16: lora_A.weight",
    ],
    "fp16-forward-overflow": ["NaN detected in latents: a.png"],
    "half-on-cpu": [
        "\"LayerNormKernelImpl\" not implemented for 'Half'",
        "\"addmm_impl_cpu_\" not implemented for 'Half'",
        "\"slow_conv2d_cpu\" not implemented for 'Half'",
    ],
    "quantized-without-adapters": [
        "You cannot perform fine-tuning on purely quantized models.",
        "The model you are trying to fine-tune is quantized with awq but that quantization method do not support "
        "training.",
    ],
    "bf16-to-numpy": ["Got unsupported ScalarType BFloat16"],
    "conflicting-precision-settings": [
        MISMATCH + "- ds train_batch_size=8 vs hf train_batch_size=4\n- ds bf16.enabled=True vs hf bf16=False",
        "`--mixed_precision` arg cannot be set to `bf16` when `fp16` is set in the DeepSpeed config file.",
        "bfloat16 and fp16 modes cannot be simultaneously enabled",
        "At most one of fp16 and bf16 can be True, but not both",
    ],
    "half-constant-overflow": [
        "value cannot be converted to type at::Half without overflow: -1e+09",
        "value cannot be converted to type c10::BFloat16 without overflow",
    ],
    "scaler-call-order": [
        "unscale_() has already been called on this optimizer since the last update().",
        "step() has already been called since the last update().",
        "unscale_() is being called after step().",
        "Attempted unscale_ but _scale is None.",
        "The source state dict is empty, possibly because it was saved from a disabled instance of GradScaler.",
    ],
    "nonfinite-loss": ["probability tensor contains either `inf`, `nan` or element < 0"],
    "indexed-write-dtype-mismatch": [
        "Index put requires the source and destination dtypes match, got Half for the destination and Float for the "
        "source.",
        "masked_scatter: expected self and source to have same dtypes but gotHalf and Float",
        "index_add_(): self (Half) and source (Float) must have the same scalar type",
    ],
    "optimizer-state-dtype-mismatch": [SAME_INDEX, "expected dtype float for `end` but got dtype c10::BFloat16"],
    "tf32-unsupported": ["--tf32 requires Ampere or a newer GPU arch, cuda>=11 and torch>=1.7"],
    "attention-dtype-mismatch": [
        "Expected query, key, and value to have the same dtype, but got query.dtype: float key.dtype: float and "
        "value.dtype: c10::Half instead.",
        "Expected attn_mask dtype to be bool or to match query dtype, but got attn_mask.dtype: float and "
        "query.dtype: c10::Half instead.",
    ],
    "quantized-weight-requires-grad": [
        "only Tensors of floating point dtype can require gradients",
        "Only Tensors of floating point and complex dtype can require gradients",
    ],
    "quantized-model-cast": [
        "You cannot cast a bitsandbytes model in a new `dtype`.",
        "`.half()` is not supported for quantized model.",
        "`.to` is not supported for `4-bit` or `8-bit` bitsandbytes models.",
    ],
    "fused-optimizer-clipping": [
        "The current optimizer, AdamW, does not allow for gradient clipping because it performs unscaling of "
        "gradients internally.",
        "AMP and the LBFGS optimizer are not compatible.",
    ],
    "loss-target-dtype-mismatch": ["Found dtype Float but expected Half", "Found dtype Float but expected BFloat16"],
    "checkpoint-recompute-dtype": [RECOMPUTED.format(8, "float32")],
}
LOOK_ALIKES = [
    "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same",
    "Input type (torch.cuda.HalfTensor) and weight type (torch.HalfTensor) should be the same",
    "Input type (CUDABFloat16Type) and weight type (CPUBFloat16Type) should be the same",
    "Input type (unsigned char) and bias type (float) should be the same",
    "expected scalar type Long but found Int",
    "expected scalar type Long but found Half",
    "Found dtype Long but expected Float",
    "mat1 and mat2 must have the same dtype, but got Long and Float",
    "expected mat1 and mat2 to have the same dtype, but got: __int64 != float",
    "expected m1 and m2 to have the same dtype, but got: long int != c10::Half",
    "\"nll_loss_forward_reduce_cuda_kernel_2d_index\" not implemented for 'Float'",
    "\"nll_loss_forward_reduce_cuda_kernel_2d_index\" not implemented for 'Half'",
    "\"LayerNormKernelImpl\" not implemented for 'Long'",
    "mat1 and mat2 shapes cannot be multiplied (512x4096 and 1x8388608)",
    "value cannot be converted to type int without overflow",
    "value cannot be converted to type float without overflow",
    "Index put requires the source and destination dtypes match, got Float for the destination and Long for the source",
    "Expected attn_mask dtype to be bool or float or to match query dtype, but got attn_mask.dtype: long int and "
    "query.dtype: float instead.",
    "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!",
    "optimizer got an empty parameter list",
    "Unsupported dtype Bool",
    MISMATCH + "- ds train_batch_size=8 vs hf train_batch_size (calculated)=4",
    RECOMPUTED.format(0, "bfloat16"),
]
SHAPES = ["RuntimeError: {}", "{}", "Hallo, ich bekomme RuntimeError: {} und weiß nicht warum", "报错\uff1a{}"]


@pytest.mark.parametrize(("rule", "message"), [(rule, text) for rule, texts in MESSAGES.items() for text in texts])
def test_a_known_message_names_its_rule(rule, message):
    for shape in SHAPES:
        finding = explain(shape.format(message)).findings[0]
        assert finding.rule == rule
        assert finding.fixes


@pytest.mark.parametrize("message", LOOK_ALIKES)
def test_a_look_alike_is_not_a_precision_problem(message):
    for shape in SHAPES:
        assert not explain(shape.format(message)).findings
    explanation = explain(f"RuntimeError: {message}")
    assert "not a precision problem" in explanation.remark
    assert message.startswith(explanation.other_errors[0].message[:40])
