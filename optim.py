"""AdamW, NAdamW, Muon and Nora, the weight average (EMA) and the learning-rate schedules.

One optimizer with a rule for each group, because engines expect a single one. The average is part of its state, so
it is sharded, saved and restored with the rest. An optimizer that the config names steps inside this one.

A step never waits for the device: the count of updates and the decision to skip are tensors there. A rule
gets many parameters at once, all updated equally often, and launches as many kernels for 100 layers as for 2.
"""

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config, ModelConfig, OptimConfig, ScheduleConfig
from flatlm.common.errors import UserError
from flatlm.optimizers import tensors
from flatlm.optimizers.named_optimizer import NamedOptimizer
from flatlm.optimizers.tensors import local, local_stack, whole_stack
from flatlm.optimizers.tensors import whole as whole  # for a rule of your own

Group = dict[str, Any]  # a parameter group, as torch.optim has them
States = list[dict[str, Any]]


def locals_of(states: States, name: str) -> list[Tensor]:
    return [local(state[name]) for state in states]


def adamw(params: list[Tensor], states: States, group: Group, config: OptimConfig) -> None:
    beta1, beta2 = config.betas or (0.9, 0.95)
    torch._fused_adamw_(
        [local(p) for p in params],
        [local(p.grad) for p in params],
        locals_of(states, "exp_avg"),
        locals_of(states, "exp_avg_sq"),
        [],
        [states[0]["step"] + 1] * len(params),
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        weight_decay=group["weight_decay"],
        eps=group.get("eps", config.eps),
        amsgrad=False,
        maximize=False,
        found_inf=group["skip"],
    )


def nadamw(params: list[Tensor], states: States, group: Group, config: OptimConfig) -> None:
    beta1, beta2 = config.betas or (0.9, 0.999)
    t = states[0]["step"] + 1
    grads = [local(p.grad) for p in params]
    means, squares = locals_of(states, "exp_avg"), locals_of(states, "exp_avg_sq")
    tensors.lerp_(means, grads, 1 - beta1, group["skip"])
    tensors.lerp_(squares, list(torch._foreach_mul(grads, grads)), 1 - beta2, group["skip"])

    roots = torch._foreach_div(squares, tensors.bias_correction(beta2, t))
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, group.get("eps", config.eps))
    updates = list(torch._foreach_lerp(grads, means, beta1))
    torch._foreach_div_(updates, roots)
    torch._foreach_div_(updates, tensors.bias_correction(beta1, t))
    tensors.descend_([local(p) for p in params], updates, group["lr"], group["weight_decay"], group["skip"])


def with_momentum(params: list[Tensor], states: States, group: Group, config: OptimConfig) -> Tensor:
    """The direction of each of these matrices, which have one shape, as a stack of this process's parts."""
    grads, momenta = [local(p.grad) for p in params], locals_of(states, "momentum")
    tensors.lerp_(momenta, grads, 1 - config.momentum, group["skip"])
    lookahead = config.momentum if config.lookahead is None else config.lookahead
    return torch.stack(torch._foreach_lerp(grads, momenta, lookahead) if config.nesterov else momenta)


def orthogonalize(x: Tensor, steps: int) -> Tensor:
    """Newton-Schulz on a stack of matrices: pushes every singular value towards 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT, steps).mT
    a, b, c = 3.4445, -4.7750, 2.0315
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def muon(params: list[Tensor], states: States, group: Group, config: OptimConfig) -> None:
    like = params[0]
    rows, columns = like.shape[-2:]  # a parameter with more dimensions is a stack of matrices
    x = whole_stack(with_momentum(params, states, group, config).to(group["dtype"]), like).reshape(-1, rows, columns)
    iterate = functools.partial(orthogonalize, steps=config.ns_steps)
    x = tensors.split_among_ranks(iterate, x) if group["distributed"] else iterate(x)
    scale = math.sqrt(max(1, rows / columns)) if config.muon_scale == "original" else 0.2 * max(rows, columns) ** 0.5
    descend_along(params, local_stack(x.unflatten(0, (len(params), *like.shape[:-2])), like), scale, group)


def nora(params: list[Tensor], states: States, group: Group, config: OptimConfig) -> None:
    like = params[0]
    weight, update = torch.stack([local(p) for p in params]), with_momentum(params, states, group, config)
    has_rows = local(like).shape[-1] == like.shape[-1]  # it works row by row, so whole rows need nothing from others
    if not has_rows:
        weight, update = whole_stack(weight, like), whole_stack(update, like)
    along = F.normalize(weight, dim=-1, eps=config.nora_eps)
    across = F.normalize(update - (update * along).sum(-1, keepdim=True) * along, dim=-1, eps=config.nora_eps)
    scale = math.sqrt(max(1, like.shape[-2] / like.shape[-1]))
    descend_along(params, across if has_rows else local_stack(across, like), scale, group)


def descend_along(params: list[Tensor], stack: Tensor, scale: float, group: Group) -> None:
    updates = list(stack.to(params[0].dtype).mul(scale).contiguous().unbind())
    tensors.descend_([local(p) for p in params], updates, group["lr"], group["weight_decay"], group["skip"])


# Each rule's update, and the tensors that it keeps for every parameter.
RULES: dict[str, tuple[Callable[[list[Tensor], States, Group, OptimConfig], None], list[str]]] = {
    "adamw": (adamw, ["exp_avg", "exp_avg_sq"]),
    "nadamw": (nadamw, ["exp_avg", "exp_avg_sq"]),
    "muon": (muon, ["momentum"]),
    "nora": (nora, ["momentum"]),
}
# These heed group["skip"]. For any other rule, the host first asks the device whether to take the step.
SKIPS_ON_DEVICE = {"adamw", "nadamw", "muon", "nora"}
STACKS_MATRICES = {"muon", "nora"}  # and so get matrices of one shape at a time
# For each optim.name: the rule for the blocks' matrices, and the rule for everything else.
OPTIMIZERS = {
    "adamw": ("adamw", "adamw"),
    "nadamw": ("nadamw", "nadamw"),
    "muon": ("muon", "adamw"),
    "nora_nadamw": ("nora", "nadamw"),
}
NORA_LR = 5e-3
ROLES = {"matrix": "block matrices", "embedding": "embeddings and head", "vector": "norms, biases and scalars"}


def rules_of(config: OptimConfig) -> tuple[str, str]:
    return OPTIMIZERS.get(config.name, ("named", "adamw" if config.matrices_only else "named"))


def stated_by_layers(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Each parameter's role and rate, where its layer has `roles = {"gate.weight": "vector"}` or `rates = {...}`."""
    stated: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, module in model.named_modules():
        for key in ("roles", "rates"):
            for name, value in getattr(module, key, {}).items():
                # LoRA moves a layer that it wraps to `base_layer`.
                if name not in {own.replace(".base_layer.", ".") for own, _ in module.named_parameters()}:
                    raise UserError(f"the {key} of {type(module).__name__} name {name}, which is not its parameter")
                if key == "roles" and value not in ROLES:
                    raise UserError(f"the role of {path}.{name} is {value}. Choose from: {', '.join(ROLES)}")
                stated[f"{path}.{name}".lstrip(".")][key] = value
    return stated


def matrix_settings(config: OptimConfig, shape: ModelConfig | None) -> Group:
    """For the blocks' matrices. If the rates were tuned on another shape, this is where they are carried over."""
    rule = rules_of(config)[0]
    lr, decay = (NORA_LR, 0.0) if rule == "nora" else (config.lr, config.weight_decay)
    if config.matrix_lr is not None:
        lr = config.matrix_lr
    if config.matrix_weight_decay is not None:
        decay = config.matrix_weight_decay
    wider, deeper = (shape.width_ratio, shape.depth_ratio) if shape else (1.0, 1.0)
    # AdamW's update moves a layer's output in proportion to the width; an orthogonal one of its size, to the root.
    slower = wider ** {"muon": 0 if config.muon_scale == "original" else 0.5, "nora": 0.5}.get(rule, 1)
    return {"rule": rule, "peak_lr": lr / slower, "weight_decay": decay * slower, "eps": config.eps / (wider * deeper)}


def parameter_groups(
    named: Iterable[tuple[str, nn.Parameter]],
    config: OptimConfig,
    stated: Mapping[str, dict[str, Any]] = {},
    shape: ModelConfig | None = None,
) -> list[Group]:
    others = {"rule": rules_of(config)[1], "peak_lr": config.lr, "weight_decay": config.weight_decay}
    by_role = {"matrix": matrix_settings(config, shape), "embedding": others, "vector": others | {"weight_decay": 0.0}}
    own_lr = {"embedding": config.embedding_lr, "position_embedding": config.embedding_lr, "head": config.head_lr}
    members: dict[str, dict[float, list[Tensor]]] = {role: defaultdict(list) for role in ROLES}  # by role and rate
    for name, p in named:
        dimensions = len(getattr(p, "ds_shape", p.shape))  # ZeRO-3 leaves a parameter empty between uses
        role = "vector" if dimensions < 2 else "matrix" if name.startswith("blocks.") else "embedding"
        role = stated.get(name, {}).get("roles", role)
        lr = config.vector_lr if role == "vector" else own_lr.get(name.partition(".")[0])
        peak = (by_role[role]["peak_lr"] if lr is None else lr) * stated.get(name, {}).get("rates", 1.0)
        if p.requires_grad:
            members[role][peak].append(p)
    return [
        by_role[role] | {"role": ROLES[role], "params": params, "peak_lr": peak, "lr": peak}
        for role, by_rate in members.items()
        for peak, params in by_rate.items()
    ]


def groups_of(model: nn.Module, config: OptimConfig, parameters: Iterable[Tensor] | None = None) -> list[Group]:
    wanted = set(model.parameters() if parameters is None else parameters)
    named = [(name, p) for name, p in model.named_parameters() if p in wanted]
    shape = model.config if isinstance(getattr(model, "config", None), ModelConfig) else None
    return parameter_groups(named, config, stated_by_layers(model), shape)  # type: ignore[arg-type]


class Optimizer(torch.optim.Optimizer):
    # torch wraps these to hide them from its compiler, and importing that would add a second to every launch.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)

    def __init__(
        self,
        model: nn.Module,
        config: OptimConfig,
        dtype: torch.dtype = torch.float32,
        distributed: bool = False,
        parameters: Iterable[Tensor] | None = None,
    ) -> None:
        """`dtype` is that of Muon's iteration, and if `distributed`, the ranks divide that work among them.

        `parameters` are those of the model that this optimizer updates. Leave out any that another one does.
        """
        super().__init__(groups_of(model, config, parameters), {"dtype": dtype, "distributed": distributed})
        self.config = config
        self.named = NamedOptimizer(config, self.named_groups()) if self.named_groups() else None
        self.skip: Tensor | None = None  # 1.0 if the next step is not to be taken. Clipping sets it
        self.calls = 0  # of `step`, taken or not
        for p in model.parameters():
            if not p.is_contiguous():  # fused kernels walk a weight and its update in the order of memory
                p.data = p.data.contiguous()

    def named_groups(self) -> list[Group]:
        return [group for group in self.param_groups if group["rule"] == "named"]

    def state_names(self, group: Group) -> list[str]:
        """The tensors that are kept here for each parameter, in its shape."""
        own = RULES[group["rule"]][1] if group["rule"] in RULES else []
        return own + (["average"] if self.config.ema_decay else [])

    def state_of(self, p: Tensor, group: Group) -> dict[str, Any]:
        if "step" not in self.state[p]:
            self.state[p] |= {name: torch.zeros_like(p) for name in self.state_names(group)}
            self.set_updates(p, 0)
            if self.config.ema_decay:
                self.state[p]["average"].copy_(p.detach())
        return self.state[p]

    def set_updates(self, p: Tensor, count: int) -> None:
        """Parameters of one `cohort` have equal counts, which the host thus knows without reading them."""
        self.state[p] |= {"step": torch.full((), count, dtype=torch.float32, device=p.device), "cohort": count}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        skip, self.skip = self.skip, None
        self.calls += 1
        if skip is not None and (skip.is_mps or not SKIPS_ON_DEVICE.issuperset(rules_of(self.config))):
            if skip.item():  # Apple's kernels have no such switch
                return
            skip = None
        if self.named:
            self.named.step([group["lr"] for group in self.named_groups()])
        for group in self.param_groups:
            for params in self.alike(group):
                self.update(params, group | {"skip": skip})

    def alike(self, group: Group) -> list[list[Tensor]]:
        """The parameters that have a gradient, in lists that one call of the rule can take."""
        found = defaultdict(list)
        for p in group["params"]:
            state = self.state_of(p, group)
            if p.grad is None:
                state["cohort"] = hash((state["cohort"], self.calls))  # it falls behind the others
            else:
                layout = (p.shape, getattr(p, "placements", None)) if group["rule"] in STACKS_MATRICES else None
                found[state["cohort"], p.dtype, layout].append(p)
        return [chunk for params in found.values() for chunk in tensors.chunks(params)]

    def update(self, params: list[Tensor], group: Group) -> None:
        states, skip = [self.state[p] for p in params], group["skip"]
        if group["rule"] in RULES:
            RULES[group["rule"]][0](params, states, group, self.config)
        if self.config.ema_decay:  # it forgets fast at first, or a short run would validate its initial weights
            weight = (9 / (10 + states[0]["step"])).clamp(min=1 - self.config.ema_decay)
            tensors.lerp_(locals_of(states, "average"), [local(p) for p in params], weight, skip)
        counts = [state["step"] for state in states]
        torch._foreach_add_(counts, [torch.ones_like(counts[0]) if skip is None else 1 - skip] * len(counts))


def set_learning_rate(optimizer: torch.optim.Optimizer, config: Config, step: int, total: int) -> float:
    """Put every group on the schedule for this step, counted from 1, and return what optim.lr has become."""
    multiplier = rate_multiplier(config.schedule, step - 1, total)
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * multiplier
    return config.optim.lr * multiplier


def warmup_steps(config: ScheduleConfig, total: int) -> int:
    return round((config.warmup_ratio or 0) * total) if config.warmup_steps is None else config.warmup_steps


def phases(config: ScheduleConfig, total: int) -> tuple[int, int, int]:
    """The steps of warm-up, at the peak (under wsd alone), and of decay. They may not fit in `total`."""
    warmup = warmup_steps(config, total)
    rest = max(1, total - warmup)
    if config.name != "wsd":
        return warmup, 0, rest
    stable = max(0, rest - config.decay_steps) if config.decay_steps else round(config.stable_ratio * rest)
    stable = stable if config.stable_steps is None else config.stable_steps
    return warmup, stable, config.decay_steps or max(1, rest - stable)


def rate_multiplier(config: ScheduleConfig, t: int, total: int) -> float:
    """For step t, counted from 0."""
    warmup, stable, decay = phases(config, total)
    if t < warmup:
        return (t + 1) / warmup
    done: float = max(0, t - warmup - stable)
    length: float = decay
    if config.name == "sgdr":
        length = config.cycle_length
        while done >= length:
            done, length = done - length, length * config.t_mult
    progress = min(1.0, done / length)
    if config.name == "constant":
        return 1.0
    if config.name == "wsd":
        return config.floor + (1 - config.floor) * (1 - progress) ** (2 if config.decay_shape == "square" else 1)
    return config.floor + (1 - config.floor) * (1 + math.cos(math.pi * progress)) / 2
