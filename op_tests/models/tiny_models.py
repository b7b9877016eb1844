"""Any model family of transformers, cut down from its default config, with inputs to match."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_WEIGHTS, VOCABULARY, TOKENS = 30_000_000, 96, 12

WIDTH = "hidden_size|d_model|n_embd|embed_dim|dim|emb_dim|hidden_dim"
HEADS = r"(num_|n_)?(encoder_|decoder_)?(num_)?(attention_)?heads?"
LAYERS = r"(num_|n_)?(encoder_|decoder_)?(num_)?(hidden_)?layers?|depth"
# The most that a setting with such a name may be. Windows and sparse lists must be shorter than
# the input, to have an effect.
LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|_lora_rank).*|d_ff|d_inner|n_inner": 32,
    r"(moe_|num_|n_)+(local_|routed_|zero_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|index_topk_blocks": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk|index_block_size": 4,
    r"num_kv_shared_layers": 0,
    r"(mamba_)?chunk_size|mamba_d_state|linear_num_\w+_heads|index_n_heads": 8,
    r"max_position_embeddings": 4096,
    r"linear_(num_heads|head_dim)": 8,
}
# For settings that a default config leaves to the checkpoint.
UNSET = {
    "vocab_size": VOCABULARY, "num_key_value_heads": 2, "n_routed_experts": 4,
    "n_shared_experts": 1, "num_experts_per_tok": 2, "vocabulary_map": {"<image>": 90},
}  # fmt: skip
# For families whose first layers or defaults have no attention, or not their own kind.
TWO = {"num_hidden_layers": 2}
SETTINGS = {
    "bamba": TWO | {"attn_layer_indices": [1]},
    "granitemoehybrid": TWO | {"layer_types": ["mamba", "attention"]},
    "jamba": TWO | {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": TWO | {"layer_types": ["conv", "full_attention"]},
    # Nothing is chosen after an attention layer, whose rounding could change the choice.
    "minimax_m3_vl_text": TWO
    | {"sparse_attention_config": {"sparse_attention_freq": [1, 0]}}
    | {"mlp_layer_types": ["dense", "dense"], "dense_intermediate_size": 32},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm4v_moe_text": {"head_dim": 128},
    "gemma3n_text": TWO | {"intermediate_size": 32, "activation_sparsity_pattern": [0.0, 0.0]},
    "siglip_vision_model": {"hidden_size": 144, "num_attention_heads": 2, "image_size": 48},
    "falcon_h1": {"mamba_d_ssm": 16},
}


def _classes():
    """Each family's bare model, or else its first with a head."""
    tables = [x for name, x in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")]
    found = {}
    for table in (modeling_auto.MODEL_MAPPING_NAMES, *tables):
        for family, names in table.items():
            name = names if isinstance(names, str) else names[0]
            if not name.endswith("Config"):
                found.setdefault(family, name)
    return found


CLASSES = _classes()


def _shrink(config, is_narrowed):
    """Leaves two heads of the old size, and two layers or one of each kind."""
    old = dict(vars(config))
    numbers = {name: x for name, x in old.items() if type(x) is int}

    def named(pattern):
        return {name: x for name, x in numbers.items() if re.fullmatch(pattern, name)}

    new = {n: min(x, most) for pattern, most in LIMITS.items() for n, x in named(pattern).items()}
    new |= {n: x % 16 + 80 for n, x in named(r".*(token_id|_index|_idx)").items() if x >= 80}
    width, heads = (next(iter(named(pattern).values()), None) for pattern in (WIDTH, HEADS))
    unset = UNSET | ({"head_dim": width // heads} if width and heads else {})
    new |= {name: x for name, x in unset.items() if old.get(name, x) is None}
    if is_narrowed and width and heads:
        widths = named(f"{WIDTH}|(embedding|cross_attention_hidden)_size")
        new |= {n: width // heads * 2 for n, x in widths.items() if x == width}
        new |= dict.fromkeys(named(HEADS), 2)
        new |= {n: 1 + (x >= heads) for n, x in named(r".*(key_value|kv)_heads").items()}
        new |= {n: max(x * 2 // heads, 1) for n, x in named(r"mamba_(n|num)_heads").items()}
        new |= dict.fromkeys(named(r"(mamba_)?n_groups"), 1)
        if "index_block_size" in numbers and "num_key_value_heads" in new:
            new["index_n_heads"] = new["num_key_value_heads"]
    for name, layers in named(LAYERS).items():
        lists = {n: x for n, x in old.items() if isinstance(x, list) and len(x) == layers > 3}
        kinds = [str(kind) for kind in zip(*lists.values(), strict=True)]
        kept = sorted({*sorted({kinds.index(kind) for kind in kinds})[:4], 0, max(layers - 1, 0)})
        new |= {name: len(kept)} | {n: [x[i] for i in kept] for n, x in lists.items()}
    vars(config).update(new)
    for part in old.values():
        if isinstance(part, transformers.PreTrainedConfig):
            _shrink(part, is_narrowed)
    return config


def build(family, attention, is_narrowed=True):
    """In fp32. The weights follow from the family alone, and are large enough to matter."""
    kind = getattr(transformers, CLASSES[family])

    def new():
        default = transformers.AutoConfig.for_model(family, **SETTINGS.get(family, {}))
        config = _shrink(default, is_narrowed)
        kernels = {"attn_implementation": attention, "experts_implementation": "eager"}
        return kind._from_config(config, **kernels, dtype=torch.float32)

    with torch.device("meta"):
        if (weights := new().num_parameters()) > MOST_WEIGHTS:
            raise MemoryError(f"{weights} weights")
    torch.manual_seed(0)
    model = new().eval()
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            spread = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.1
            weight.data += torch.empty_like(weight).uniform_(-spread, spread)
    return model


def _inputs(model):
    config, taken = model.config, inspect.signature(model.forward).parameters
    inputs = {
        name: torch.randint(3, 80, (2, TOKENS)) for name in ("input_ids", "decoder_input_ids")
    }
    if "grid_thw" in taken:  # two images, packed as patches
        size = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        grid = torch.tensor([[1, 4, 4], [1, 2, 4]])
        return {next(iter(taken)): torch.randn(24, size), "grid_thw": grid}
    if "input_ids" not in taken or hasattr(model, "logit_scale"):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 64)
        size = (size, size) if isinstance(size, int) else size
        if size[0] <= 512:
            inputs["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), *size)
        inputs["input_values"] = torch.randn(2, 4000)
        if bins := getattr(getattr(config, "encoder_config", config), "num_mel_bins", None):
            frames = 2 * getattr(config, "max_source_positions", 0)
            inputs["input_features"] = torch.randn(2, *((bins, frames) if frames else (64, bins)))
    return {name: x for name, x in inputs.items() if name in taken}


def _floats(output):
    values = output.values() if isinstance(output, dict) else output
    values = [output] if isinstance(output, torch.Tensor) else values
    return [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()]


def results(model):
    """Of a plain batch, of one with hidden tokens, and of a decoding step after each."""
    torch.manual_seed(1)
    inputs, found = _inputs(model), []
    inputs = {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None)
        for name, x in inputs.items()
    }
    masks = [{}]
    if "input_ids" in inputs and "attention_mask" in inspect.signature(model.forward).parameters:
        ones = torch.ones(2, 2, TOKENS + 1, dtype=torch.int64, device=model.device)
        masks = [{"attention_mask": mask} for mask in ones]
        # Padding at an end would leave rows with no keys, or change nothing.
        masks[1]["attention_mask"][1, 5:7] = 0
    for mask in masks:
        output = model(**inputs, **{name: x[:, :-1] for name, x in mask.items()})
        for x in _floats(output):
            is_text = mask and x.shape[:2] == (2, TOKENS)  # whose padding may come out as anything
            found.append(x[mask["attention_mask"][:, :-1].bool()] if is_text else x)
        cache = getattr(output, "past_key_values", None)
        if cache is not None and inputs.keys() == {"input_ids"}:
            found += _floats(model(inputs["input_ids"][:, :1], past_key_values=cache, **mask))
    return found
