"""Whole steps in the styles of well-known training scripts, each against plain PyTorch."""

import collections
import contextlib
import copy
import io
import math
import os
import random
import types

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP32, both_ways, changes, mlp, weights
from torch import nn, optim

SCRIPTS = {}


def script(most_traces):
    """A script returns its model, its step, and a function that makes the i-th arguments."""

    def register(function):
        SCRIPTS[function.__name__] = function, most_traces
        return function

    return register


def images(_):
    return torch.randn(8, 3, 6, 6), torch.randint(4, (8,))


def conv_net():
    stem = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(inplace=True)
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 4))


@script(most_traces=5)
def nano_gpt(log):
    """A hand-written schedule, micro-batches, weight tying, and a print now and then."""
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(11, 8),
            "block": nn.TransformerEncoderLayer(
                8, 2, 16, 0.1, F.gelu, batch_first=True, norm_first=True
            ),
            "head": nn.Linear(8, 11, bias=False),
        }
    )
    model.head.weight = model.embed.weight
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    opt, run = optim.AdamW(groups, eps=1e-3), types.SimpleNamespace(iteration=0)

    def lr_at(it):
        if it < 2:
            return 0.01 * (it + 1) / 3
        return 0.001 + 0.0045 * (1 + math.cos(math.pi * (it - 2) / 10))

    def step(tokens):
        for group in opt.param_groups:
            group["lr"] = lr_at(run.iteration)
        for part in tokens.chunk(2):
            mask = nn.Transformer.generate_square_subsequent_mask(part.size(1) - 1)
            logits = model.head(model.block(model.embed(part[:, :-1]), mask, is_causal=True))
            loss = F.cross_entropy(logits.reshape(-1, 11), part[:, 1:].reshape(-1)) / 2
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad(set_to_none=True)
        if run.iteration % 3 == 0:
            print(f"iteration {run.iteration}, lr {opt.param_groups[0]['lr']:.2e}")
            log.append(loss.item() * 2)
        run.iteration += 1

    return model, step, lambda _: (torch.randint(11, (4, 7)),)


@script(most_traces=4)
def timm(log):
    """Mixup, stochastic depth, a scheduler of its own kind, an EMA by foreach, and a meter."""
    model = conv_net().to(memory_format=torch.channels_last)
    ema, opt = copy.deepcopy(model).eval(), optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True)
    meter = types.SimpleNamespace(total=0.0, count=0)

    def step(update, share, x, y):
        x = x.contiguous(memory_format=torch.channels_last)
        soft = F.one_hot(y, 4) * 0.9 + 0.025
        x, soft = x * share + x.flip(0) * (1 - share), soft * share + soft.flip(0) * (1 - share)
        kept = x.new_empty(len(x), 1).bernoulli_(0.8).div_(0.8)
        loss = torch.sum(-soft * F.log_softmax(model(x) * kept, dim=-1), dim=-1).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        with torch.no_grad():
            pairs = [
                (e, m)
                for e, m in zip(ema.state_dict().values(), model.state_dict().values(), strict=True)
                if e.is_floating_point()
            ]
            torch._foreach_lerp_(
                *map(list, zip(*pairs, strict=True)), max(0.1, (1 + update) ** (-2 / 3))
            )
        for group in opt.param_groups:
            group["lr"] = 0.1 * 0.9**update
        meter.total += loss.item() * x.size(0)
        meter.count += x.size(0)
        log.append(meter.total / meter.count)

    return nn.ModuleList([model, ema]), step, lambda i: (i, 0.3 + i / 20, *images(i))


@script(most_traces=3)
def torchvision_classification(log):
    """Label smoothing, top-k accuracy, smoothed values in deques, and an AveragedModel."""

    class Smoothed:
        def __init__(self):
            self.window, self.total = collections.deque(maxlen=3), 0.0

        def update(self, value):
            value = value.item() if isinstance(value, torch.Tensor) else value
            assert isinstance(value, (float, int))
            self.window.append(value)
            self.total += value

    model, meters = conv_net(), collections.defaultdict(Smoothed)
    ema = optim.swa_utils.AveragedModel(
        model, avg_fn=lambda a, p, _: 0.9 * a + 0.1 * p, use_buffers=True
    )
    opt, criterion = (
        optim.RMSprop(model.parameters(), 0.01, eps=0.03),
        nn.CrossEntropyLoss(label_smoothing=0.1),
    )

    def step(x, y):
        output = model(x.to("cpu", non_blocking=True))
        loss = criterion(output, y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        ema.update_parameters(model)
        with torch.inference_mode():
            hits = (
                output.topk(4, 1, True, True)[1].t().eq(y[None]).flatten().sum(dtype=torch.float32)
            )
        for name, value in {
            "loss": loss,
            "lr": opt.param_groups[0]["lr"],
            "top4": hits * (100.0 / len(y)),
        }.items():
            meters[name].update(value)
        log.append([meter.total for meter in meters.values()])

    return nn.ModuleList([model, ema]), step, images


@script(most_traces=3)
def torchvision_detection(log):
    """A dict of losses over a varying number of matches, a check for NaN, and a warm-up."""
    model = mlp(8, 5)
    opt = optim.SGD(model.parameters(), 0.1, 0.9)
    warmup = optim.lr_scheduler.LinearLR(opt, 0.1, total_iters=4)

    def step(features, targets):
        targets = [{key: value.to("cpu") for key, value in target.items()} for target in targets]
        labels, boxes = (
            torch.cat([target[key] for target in targets]) for key in ("labels", "boxes")
        )
        out, positive = model(features), torch.where(labels > 0)[0]
        losses = {
            "objectness": F.binary_cross_entropy_with_logits(out[:, 0], labels.float()),
            "boxes": F.smooth_l1_loss(out[positive, 1:], boxes[positive], reduction="sum")
            / labels.numel(),
        }
        total = sum(loss for loss in losses.values())
        if not math.isfinite(total.item()):
            raise SystemError(f"the loss is {total.item()}: {losses}")
        opt.zero_grad()
        total.backward()
        opt.step()
        warmup.step()
        log.append({name: loss.item() for name, loss in losses.items()})

    def arguments(i):
        counts = (3 + i, 12 - i // 2)
        return torch.randn(sum(counts), 8), [
            {"labels": torch.randint(2, (n,)), "boxes": torch.randn(n, 4)} for n in counts
        ]

    return model, step, arguments


@script(most_traces=2)
def cleanrl_ppo(log):
    """Minibatches by a permutation, a normalized advantage, and a clipped ratio."""
    agent = nn.ModuleDict({"actor": mlp(8, 3), "critic": mlp(8, 1)})
    opt, args = (
        optim.Adam(agent.parameters(), eps=1e-3),
        types.SimpleNamespace(clip=0.2, minibatch=8),
    )

    def step(iteration, observations, actions, old, advantages):
        opt.param_groups[0]["lr"] = (1 - iteration / 20) * 0.01
        order, fractions = torch.randperm(16), []
        for start in range(0, 16, args.minibatch):
            rows = order[start : start + args.minibatch]
            policy = torch.distributions.Categorical(logits=agent.actor(observations[rows]))
            ratio = (policy.log_prob(actions[rows]) - old[rows]).exp()
            with torch.no_grad():
                fractions += [(ratio - 1).abs().mean().item()]
            gain = (advantages[rows] - advantages[rows].mean()) / (advantages[rows].std() + 1e-8)
            loss = torch.max(
                -gain * ratio, -gain * ratio.clamp(1 - args.clip, 1 + args.clip)
            ).mean()
            loss += (
                0.5 * (agent.critic(observations[rows]).view(-1) - advantages[rows]).pow(2).mean()
            )
            opt.zero_grad()
            (loss - 0.01 * policy.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            opt.step()
        log.append(sum(fractions) / len(fractions))

    return (
        agent,
        step,
        lambda i: (
            i,
            torch.randn(16, 8),
            torch.randint(3, (16,)),
            torch.full((16,), -1.1),
            torch.randn(16),
        ),
    )


@script(most_traces=5)
def cleanrl_sac(log):
    """Three optimizers, a delayed actor, a temperature kept as a float, and a soft target."""
    actor, critic, log_alpha = mlp(8, 2), mlp(9, 1), torch.zeros(1, requires_grad=True)
    target, tuned = copy.deepcopy(critic), types.SimpleNamespace(alpha=1.0)
    actor_opt, critic_opt, alpha_opt = (
        optim.Adam(ps, 0.01, eps=1e-3)
        for ps in (actor.parameters(), critic.parameters(), [log_alpha])
    )

    def act(x):
        mean, spread = actor(x).chunk(2, 1)
        normal = torch.distributions.Normal(mean, spread.tanh().exp())
        sample = normal.rsample()
        return torch.cat([x, sample.tanh()], 1), normal.log_prob(sample)

    def minimize(opt, loss):
        opt.zero_grad()
        loss.backward()
        opt.step()

    def step(global_step, pairs, rewards, following):
        with torch.no_grad():
            pair, log_prob = act(following)
            goal = rewards + 0.99 * (target(pair) - tuned.alpha * log_prob)
        minimize(critic_opt, F.mse_loss(critic(pairs), goal))
        if global_step % 2 == 0:
            pair, log_prob = act(pairs[:, :8])
            minimize(actor_opt, (tuned.alpha * log_prob - critic(pair)).mean())
            minimize(alpha_opt, (-log_alpha.exp() * (log_prob.detach() - 1)).mean())
            tuned.alpha = log_alpha.exp().item()
        for p, average in zip(critic.parameters(), target.parameters(), strict=True):
            average.data.copy_(0.1 * p.data + 0.9 * average.data)
        log.append(tuned.alpha)

    return (
        nn.ModuleList([actor, critic, target]),
        step,
        lambda i: (i, torch.randn(16, 9), torch.randn(16, 1), torch.randn(16, 8)),
    )


@script(most_traces=3)
def diffusion_fine_tune(log):
    """A frozen encoder, random timesteps, min-SNR weights, and an EMA that warms up."""
    encoder = nn.Conv2d(3, 4, 2, 2).requires_grad_(False)
    unet = nn.ModuleDict(
        {
            "time": nn.Linear(8, 4),
            "body": nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 3, padding=1)),
        }
    )
    opt = optim.AdamW(unet.parameters(), 0.01, eps=1e-3)
    scheduler = optim.lr_scheduler.LambdaLR(opt, lambda n: min(1.0, (n + 1) / 4))
    noising = types.SimpleNamespace(kept=torch.linspace(0.99, 0.9, 20).cumprod(0), updates=0)
    shadow = copy.deepcopy(unet).requires_grad_(False)

    def step(batch):
        latents = encoder(batch["pixel_values"]) * 0.18
        noise, times = torch.randn_like(latents), torch.randint(0, 20, (latents.shape[0],))
        noising.kept = noising.kept.to(device=latents.device)
        kept = noising.kept[times]
        snr = kept / (1 - kept)
        while len(kept.shape) < len(latents.shape):
            kept = kept.unsqueeze(-1)
        angles = times[:, None] * torch.exp(-math.log(100) * torch.arange(4) / 4)
        time = unet.time(torch.cat([angles.sin(), angles.cos()], -1))[..., None, None]
        error = F.mse_loss(
            unet.body(kept**0.5 * latents + (1 - kept) ** 0.5 * noise + time),
            noise,
            reduction="none",
        )
        loss = (error.mean(dim=list(range(1, error.ndim))) * snr.clamp(max=5) / snr).mean()
        loss.backward()
        opt.step(), scheduler.step(), opt.zero_grad()
        noising.updates += 1
        decay = max(min((1 + noising.updates) / (10 + noising.updates), 0.999), 0.0)
        for average, p in zip(shadow.parameters(), unet.parameters(), strict=True):
            average.sub_((1 - decay) * (average - p.detach()))
        log.append({"loss": loss.detach().item(), "lr": scheduler.get_last_lr()[0]})

    return (
        nn.ModuleList([unet, shadow]),
        step,
        lambda i: ({"pixel_values": images(i)[0], "caption": f"photo {i}"},),
    )


def padded(i):
    ids = torch.randint(1, 20, (3, 5 + i))
    mask = (torch.arange(5 + i) < torch.tensor([[5 + i], [4], [3 + i]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


@script(most_traces=3)
def lora_with_peft(log):
    """Adapters on a frozen Llama, with gradient checkpointing and padded batches."""
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.LlamaConfig(
        vocab_size=20, num_key_value_heads=1, initializer_range=0.2, use_cache=False, **sizes
    )
    base = transformers.LlamaForCausalLM(config)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    ).train()
    opt = optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-3)
    scheduler = transformers.get_linear_schedule_with_warmup(opt, 2, 10)

    def step(batch):
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        opt.step(), scheduler.step(), opt.zero_grad()
        log.append(loss.detach().float())

    return model, step, lambda i: (padded(i),)


@script(most_traces=5)
def glue_without_trainer(log):
    """A BatchEncoding, accumulation by a counter, and a running total kept as a tensor."""
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=20, initializer_range=0.2, **sizes)
    )
    opt, total = optim.SGD(model.parameters(), 0.02), 0

    def step(index, batch):
        nonlocal total
        loss = model(**batch.to("cpu")).loss
        total += loss.detach().float()
        (loss / 2).backward()
        if index % 2 == 1:
            opt.step()
            opt.zero_grad()
        log.append(total.item() / (index + 1))

    return (
        model,
        step,
        lambda i: (i, transformers.BatchEncoding(padded(i) | {"labels": torch.randint(2, (3,))})),
    )


@script(most_traces=3)
def moco(log):
    """A momentum encoder, and a queue whose pointer is a buffer."""
    model = nn.ModuleDict({"query": mlp(), "key": mlp().requires_grad_(False)})
    model.register_buffer("queue", F.normalize(torch.randn(4, 64), dim=0))
    model.register_buffer("pointer", torch.zeros(1, dtype=torch.long))
    opt = optim.SGD(model.query.parameters(), 0.05, 0.9)

    def step(first, second):
        with torch.no_grad():
            for q, k in zip(model.query.parameters(), model.key.parameters(), strict=True):
                k.data = k.data * 0.9 + q.data * 0.1
            keys = F.normalize(model.key(second), dim=1)
        queries = F.normalize(model.query(first), dim=1)
        logits = torch.cat(
            [
                torch.einsum("nc,nc->n", queries, keys)[:, None],
                queries @ model.queue.clone().detach(),
            ],
            1,
        )
        logits /= 0.5
        start = int(model.pointer)
        model.queue[:, start : start + len(keys)] = keys.T
        model.pointer[0] = (start + len(keys)) % 64
        loss = F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))
        opt.zero_grad()
        loss.backward()
        opt.step()
        log.append(loss.item())

    return model, step, lambda _: torch.randn(2, 8, 8).unbind()


@script(most_traces=3)
def vae_with_annealing(log):
    """A KL weight that follows a counter, and the best loss so far."""
    model, state = (
        nn.ModuleDict({"encode": mlp(8, 4), "decode": mlp(2, 8)}),
        {"step": 0, "best": math.inf},
    )
    opt = optim.Adamax(model.parameters(), 0.01, eps=1e-2)

    def step(x):
        state["step"] += 1
        mean, log_variance = model.encode(x).chunk(2, 1)
        sample = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        weight = 1 / (1 + math.exp(-0.5 * (state["step"] - 4)))
        loss = (
            F.binary_cross_entropy(model.decode(sample).sigmoid(), x, reduction="sum")
            + weight * divergence
        ) / len(x)
        opt.zero_grad()
        loss.backward()
        opt.step()
        state["best"] = min(state["best"], loss.item())
        log.append(dict(state))

    return model, step, lambda _: (torch.rand(16, 8),)


# Compiling them all takes too long for CI. AMPPASS_SCRIPTS=99 does it.
COMPILED = random.Random(int(os.environ.get("AMPPASS_SEED", 0))).sample(
    sorted(SCRIPTS), min(int(os.environ.get("AMPPASS_SCRIPTS", 2)), len(SCRIPTS))
)


@pytest.mark.parametrize(
    ("name", "dtype", "backend"),
    [
        *((name, dtype, "eager") for name in SCRIPTS for dtype in (FP32, BF16)),
        *(pytest.param(name, BF16, "inductor", marks=pytest.mark.slow) for name in COMPILED),
    ],
)
def test_script(name, dtype, backend, monkeypatch):
    (build, most_traces), options = SCRIPTS[name], {"dtype": dtype, "backend": backend}
    if backend == "inductor":
        # It has a generator of its own, and lays tensors out otherwise, which reorders their draws.
        options["options"] = {"fallback_random": True}
        monkeypatch.setattr(torch, "randn_like", lambda x: torch.randn(x.shape))

    def scenario(wrap):
        log = []
        model, step, arguments = build(log)
        for module in model.modules() if backend == "inductor" else ():
            if isinstance(module, nn.Dropout | nn.MultiheadAttention):
                module.p = module.dropout = 0.0
        start, step = weights(model), wrap(step)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            for i in range(8):
                step(*arguments(i))
        update = torch.cat([change.flatten() for change in changes(model, start)])
        return update, list(model.buffers()), log, printed.getvalue()

    tolerance = {FP32: 1e-4, BF16: 0.06}[dtype]
    assert both_ways(scenario, tolerance, **options).trace_count <= most_traces
