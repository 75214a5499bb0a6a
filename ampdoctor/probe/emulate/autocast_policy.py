"""What CUDA autocast does to each op, by name. A conformance test holds this to torch's own kernels."""

LOWER = """
    _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv
    addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution cudnn_convolution cudnn_convolution_transpose einsum gru_cell linalg_multi_dot linalg_vecdot linear
    lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
""".split()  # noqa: SIM905
"""Inputs are cast to the autocast dtype."""

FLOAT32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity dist erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss huber_loss kl_div l1_loss
    layer_norm linalg_matrix_sqrth log log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d nuclear_norm pdist poisson_nll_loss pow reciprocal
    renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
""".split()  # noqa: SIM905
"""Inputs are cast to fp32."""

FLOAT32_RESULT = """
    cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax norm prod softmax sum
""".split()  # noqa: SIM905
"""The op is asked for an fp32 result, unless the caller named a dtype."""

WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
""".split()  # noqa: SIM905
"""Inputs are cast to the widest dtype among them."""

TORCHVISION = ["deform_conv2d", "nms", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool"]
"""They run in fp32, and floating results go back to the dtype of the first input."""

RECURRENT = ["gru", "lstm", "rnn_relu", "rnn_tanh"]
"""CUDA lowers these further down, in its cuDNN call, which a CPU tensor never reaches."""
