"""The causes that are not atomics: choices made by timing, and libraries whose determinism is an option."""

from d9m._adapters import attention, triton
from d9m._adapters.torch import inductor, nccl
from d9m._core.scopes import Hook

HOOKS = [
    Hook("triton.runtime.autotuner", triton.pin_configs),
    Hook("torch._inductor.compile_fx", inductor.untime_options),
    Hook("torch._inductor.select_algorithm", inductor.pin_algorithms),
    Hook("torch._inductor.runtime.triton_heuristics", inductor.pin_launchers),
    Hook("torch._inductor.triton_heuristics", inductor.pin_launchers),  # Up to torch 2.3.
    Hook("flash_attn.flash_attn_interface", attention.order_flash_attention),
    Hook("flash_attn_interface", attention.order_flash_attention_3),
    Hook("flash_attn_3.flash_attn_interface", attention.order_flash_attention_3),
    Hook("flash_attn.cute.interface", attention.order_flash_attention_4),
    Hook("transformers", attention.order_transformers),
    # With its variable set, it raises errors of its own, which neither `allow` nor warning mode could get past.
    Hook("transformer_engine", attention.order_transformer_engine, lambda policy: not policy.lenient),
    Hook("torch.distributed.distributed_c10d", nccl.watch_groups),
]
