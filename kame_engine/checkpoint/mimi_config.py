"""Mimi's shape, from Kyutai's mimi_config.json or from transformers' config.json."""

import math

from kame_engine.checkpoint.keys import Keys
from kame_engine.frames import FRAME_SAMPLES, FRAME_SECONDS, SAMPLE_RATE
from kame_engine.model.config import MimiConfig, TransformerConfig

MAX_POSITIONS_PER_FRAME = 16


def parse_mimi(keys: Keys) -> MimiConfig:
    config = _from_transformers(keys) if keys.peek("model_type") == "mimi" else _from_kyutai(keys)
    hop, shape = math.prod(config.ratios), config.transformer
    if not hop or FRAME_SAMPLES % hop or not 2 <= config.positions <= min(MAX_POSITIONS_PER_FRAME, config.context):
        raise keys.unsupported(f"ratios = {list(config.ratios)}", "a frame must come to 2 to 16 positions")
    if shape.dim % (2 * shape.heads):
        raise keys.invalid(f"{shape.heads} heads of even size don't divide a width of {shape.dim}")
    return config


def _from_kyutai(keys: Keys) -> MimiConfig:
    keys.one_of("sample_rate", SAMPLE_RATE)
    keys.one_of("frame_rate", 1 / FRAME_SECONDS)
    keys.one_of("channels", 1)
    seanet, quantizer, transformer = (keys.section(name) for name in ("seanet", "quantizer", "transformer"))
    dim = seanet.size("dimension", 128)

    seanet.one_of("channels", 1)
    seanet.one_of("causal", True, default=False)
    seanet.one_of("activation", "ELU")
    seanet.one_of("norm", "none")
    seanet.one_of("pad_mode", "constant", default="reflect")
    seanet.one_of("true_skip", True)
    seanet.ignore("disable_norm_outer_blocks")
    quantizer.one_of("input_dimension", dim)
    quantizer.one_of("output_dimension", dim)
    quantizer.ignore("q_dropout", "no_quantization_rate", "decay", "threshold_usage_ratio", "replaced_usage_ratio")
    transformer.one_of("d_model", dim)
    transformer.one_of("input_dimension", dim)
    transformer.one_of("output_dimensions", [dim])
    transformer.one_of("causal", True, default=False)
    transformer.one_of("conv_layout", True, default=False)
    transformer.one_of("gating", "none")
    transformer.one_of("norm", "layer_norm")
    transformer.one_of("positional_embedding", "rope", default="sin")

    config = MimiConfig(
        transformer=TransformerConfig(
            dim,
            transformer.size("num_heads"),
            transformer.size("num_layers"),
            transformer.size("dim_feedforward", 2048),
            layer_scale=transformer.take("layer_scale", float, None) is not None,
        ),
        context=transformer.size("context"),
        max_period=transformer.size("max_period", 10_000, float),
        filters=seanet.size("n_filters", 32),
        ratios=seanet.numbers("ratios"),
        kernel=seanet.size("kernel_size", 7),
        last_kernel=seanet.size("last_kernel_size", 7),
        residual_kernel=seanet.size("residual_kernel_size", 3),
        residual_layers=seanet.size("n_residual_layers", 3),
        dilation_base=seanet.size("dilation_base", 2),
        compress=seanet.size("compress", 2),
        codebooks=quantizer.size("n_q", 8),
        semantic_codebooks=quantizer.size("n_q_semantic", 1),
        bins=quantizer.size("bins", 1024),
        code_dim=quantizer.size("dimension", 128),
    )
    for section in (keys, seanet, quantizer, transformer):
        section.finish()
    return config


def _from_transformers(keys: Keys) -> MimiConfig:
    """Such a file also holds that library's own bookkeeping, so unknown keys pass."""
    usual = MimiConfig()
    dim = keys.size("hidden_size", usual.transformer.dim)
    heads = keys.size("num_attention_heads", usual.transformer.heads)
    code_dim = keys.size("codebook_dim", usual.code_dim)
    rope = keys.section("rope_parameters", {})
    rope.one_of("rope_type", "default")
    fixed = {
        "sampling_rate": SAMPLE_RATE,
        "audio_channels": 1,
        "use_causal_conv": True,
        "use_conv_shortcut": False,
        "pad_mode": "constant",
        "trim_right_ratio": 1,
        "hidden_act": "gelu",
        "attention_bias": False,
        "norm_eps": usual.transformer.epsilon,
        "num_key_value_heads": heads,
        "head_dim": dim // heads,
        "upsample_groups": dim,
        "vector_quantization_hidden_dimension": code_dim,
    }
    for key, value in fixed.items():
        keys.one_of(key, value)
    return MimiConfig(
        transformer=TransformerConfig(
            dim,
            heads,
            keys.size("num_hidden_layers", usual.transformer.layers),
            keys.size("intermediate_size", usual.transformer.hidden),
            layer_scale=True,
        ),
        context=keys.size("sliding_window", usual.context),
        max_period=rope.size("rope_theta", keys.size("rope_theta", usual.max_period, float), float),
        filters=keys.size("num_filters", usual.filters),
        ratios=keys.numbers("upsampling_ratios", usual.ratios),
        kernel=keys.size("kernel_size", usual.kernel),
        last_kernel=keys.size("last_kernel_size", usual.last_kernel),
        residual_kernel=keys.size("residual_kernel_size", usual.residual_kernel),
        residual_layers=keys.size("num_residual_layers", usual.residual_layers),
        dilation_base=keys.size("dilation_growth_rate", usual.dilation_base),
        compress=keys.size("compress", usual.compress),
        codebooks=keys.size("num_quantizers", usual.codebooks),
        semantic_codebooks=keys.size("num_semantic_quantizers", usual.semantic_codebooks),
        bins=keys.size("codebook_size", usual.bins),
        code_dim=code_dim,
    )
