"""Six random layers of Qwen3-30B-A3B, trained and sampled beside stock transformers."""

from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.timing import check_close
from benchmarks.twins import twin
from moe_torch import hf, with_aux_loss

STOCK = "stock"
_SIZES = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
_SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 8192}
_TINY = {
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "num_experts": 8,
    "head_dim": 4,
    "vocab_size": 50,
}


def _stock(bench):
    sizes = _SIZES | (_TINY if bench.tiny else {})
    layers = 1 if bench.tiny or bench.warms else 6
    config = AutoConfig.for_model(
        "qwen3_moe", num_hidden_layers=layers, norm_topk_prob=True, **sizes
    )
    with bench.device:
        return AutoModelForCausalLM.from_config(
            config, dtype=bench.dtype, experts_implementation="grouped_mm"
        )


def _variants(stock):
    hf.register()
    models = {STOCK: stock, "register": twin(stock), "converted": hf.replace_moe_layer(twin(stock))}
    models["register"].set_experts_implementation("moe_torch")
    return models


def _ids(bench, model, *shape):
    return torch.randint(model.config.vocab_size, shape, device=bench.device)


def _train(bench, models, title):
    for rows, length in [(2, 4)] if bench.tiny else [(1, 1024), (4, 1024), (16, 1024)]:
        ids = _ids(bench, models[STOCK], rows, length)

        def step(name, ids=ids):
            model = models[name].train()
            output = model(ids, labels=ids, use_cache=False)
            (with_aux_loss(output.loss, model) if "losses" in name else output.loss).backward()
            model.zero_grad()
            return output.logits.detach()

        expected, steps = step(STOCK), {STOCK: partial(step, STOCK)}
        for name in list(models)[1:]:
            with bench.trying(name):
                check_close(name, step(name), expected, 0.2)  # Tokens that go elsewhere spread.
                steps[name] = partial(step, name)
        times = bench.milliseconds(steps, 0.1, 3)
        cells = [
            (n, f"{ms:.1f}", f"{times[STOCK] / ms:.2f}", bench.peak_mib(steps[n]))
            for n, ms in times.items()
        ]
        bench.table(
            f"{title} of {rows * length} tokens", ("", "ms", "speed over stock", "peak, MiB"), cells
        )


def training(bench):
    models = _variants(stock := _stock(bench))
    models["converted, with losses"] = hf.replace_moe_layer(twin(stock), balance_coef=0.01)
    _train(bench, models, "A training step")


def lora(bench):
    import peft

    stock, targets = _stock(bench), ["experts.gate_up_proj", "experts.down_proj"]
    config = partial(
        peft.LoraConfig,
        r=16,
        lora_alpha=32,
        target_modules=["q_proj", "v_proj"],
        target_parameters=targets,
    )
    models = {
        name: peft.get_peft_model(twin(stock), config()) for name in (STOCK, "accelerate_lora")
    }
    hf.accelerate_lora(models["accelerate_lora"])
    _train(bench, models, "A step of PEFT's LoRA")


def generation(bench):
    models, new = _variants(_stock(bench)), 2 if bench.tiny else 16
    options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    for rows in (1, 16):
        ids = _ids(bench, models[STOCK], rows, 32)
        options["attention_mask"] = torch.ones_like(ids)
        calls = {
            name: partial(model.eval().generate, ids, **options) for name, model in models.items()
        }
        times = bench.milliseconds(calls, 0.1, 3)
        cells = [
            (name, f"{ms / new:.2f}", f"{times[STOCK] / ms:.2f}") for name, ms in times.items()
        ]
        bench.table(f"generate, for {rows} rows", ("", "ms a token", "speed over stock"), cells)
