"""A module that is put together from a seed, and the plain torch loop that says what training it means."""

import copy
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen as L

WIDTH, BATCH, STEPS = 5, 8, 4
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
)


def global_batches():
    """Each row has inputs, a target, a token and an arm. Two ranks that take turns get one arm each."""
    generator, count = torch.Generator().manual_seed(0), BATCH * STEPS
    tokens, arms = torch.randint(7, (count, 1), generator=generator), torch.arange(count)[:, None] % 2
    return torch.cat([torch.randn(count, WIDTH + 1, generator=generator), tokens, arms], 1).split(BATCH)


@dataclass(frozen=True)
class Draw:
    seed: int = 0
    frozen: str | None = None
    tied: str | None = None
    unused: str | None = None
    sparse: str | None = None
    teacher: str | None = None
    update: str = "lerp_"
    constraint: str | None = None
    buffers: tuple = ()
    meta: str | None = None
    side_loss: str | None = None
    branch: str | None = None
    recompute: str | None = None
    optimizer: str = "sgd"
    manual: bool = False
    clip: str | None = None
    accumulate: int = 1
    hidden: int = 7
    hook: str | None = None
    norms: str | None = None

    @classmethod
    def of(cls, seed):
        chance = random.Random(seed)

        def maybe(*choices, often=0.35):
            return chance.choice(choices) if chance.random() < often else None

        sparse, manual = maybe("root", "block", "tied", "one arm"), chance.random() < 0.25
        dense_only = ("adamw", "fused sgd", "schedule-free", "schedule-free", "counting", "global statistic")
        return cls(
            seed,
            frozen=maybe("layer", "block", "first"),
            tied=maybe("blocks", "root and block"),
            unused=maybe("root", "block", "scalar", often=0.25),
            sparse=sparse,
            teacher=maybe("layer", "blocks"),
            update=chance.choice(("lerp_", "data.mul_", "data =", "foreach")),
            constraint=maybe("clamp_", "data *=", "data =", often=0.25),
            buffers=tuple((dtype, chance.random() < 0.5) for dtype in chance.sample(DTYPES, chance.randint(0, 3))),
            meta=maybe("all ranks", "rank 1", often=0.2),
            side_loss=maybe("attribute", "list", "only", "penalty"),
            branch=maybe("root", "block", "experts"),
            recompute=maybe("policy", "policy", "checkpoint", "reentrant"),
            optimizer=chance.choice(("sgd", "counting") if sparse else ("sgd", *dense_only)),
            manual=manual,
            clip=maybe("norm", "value"),
            accumulate=1 if manual else chance.choice((1, 1, 2)),
            hook=maybe("total norm", "each norm", "each element"),
            norms=None if sparse else maybe("each", "total", often=0.25),
        )


class Counting(torch.optim.Optimizer):
    """It counts steps in its groups and in its state, and has a method that moves the weights by their state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        self.state["calls"] = (self.state["calls"] or 0) + 1
        for group in self.param_groups:
            moved = [parameter for parameter in group["params"] if parameter.grad is not None]
            group["steps"] += bool(moved)
            for parameter in moved:
                if "start" not in self.state[parameter]:
                    self.state[parameter]["start"] = parameter.clone()
                parameter.add_(parameter.grad, alpha=-self.rate(group, moved, parameter))
        return loss

    def rate(self, group, moved, parameter):
        return 0.05 / group["steps"]

    @torch.no_grad()
    def pull_back(self):
        for parameter in self.param_groups[0]["params"]:
            if self.state[parameter]:
                parameter.data.lerp_(self.state[parameter]["start"], 0.25)


class WithGlobalStatistic(Counting):
    def rate(self, group, moved, parameter):
        group["total"] = sum(float(parameter.grad.abs().sum()) for parameter in moved)
        return 0.5 / (1 + group["total"])


class WithNorms(Counting):
    """It scales by each weight's own norm, or by that of all gradients, and keeps neither."""

    def __init__(self, parameters, norms):
        super().__init__(parameters)
        self.norms = norms

    def rate(self, group, moved, parameter):
        if self.norms == "each":
            return 0.1 / (1 + parameter.norm().item())
        return 0.1 / (1 + sum(float(each.grad.norm()) ** 2 for each in moved) ** 0.5)


class Buffers(nn.Module):
    """Each holds a number that a narrower dtype would lose, and counts the steps."""

    def __init__(self, kinds):
        super().__init__()
        for index, (dtype, is_persistent) in enumerate(kinds):
            self.register_buffer(f"b{index}", torch.empty(3, dtype=dtype), is_persistent)
        self.reset_parameters()

    def reset_parameters(self):
        for buffer in self.buffers():
            buffer.fill_(1001 if buffer.itemsize > 2 else 1)

    def forward(self, x):
        for buffer in self.buffers():
            x = x + 0.01 * (buffer.real.float().mean() % 7)
            buffer.logical_not_() if buffer.dtype == torch.bool else buffer.add_(1)
        return x


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.ones(()))

    def reset_parameters(self):
        nn.init.ones_(self.value)


def by_arm(layers, x, arms):
    """Calls only the layers that some row asks for."""
    for arm in arms.unique().tolist():
        x = torch.where((arms == arm)[..., None], layers[arm](x), x)
    return x


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x)


class Layer(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.up, self.down = draw, nn.Linear(WIDTH, draw.hidden), nn.Linear(draw.hidden, WIDTH)
        # Under torch's own checkpoint, a plain loop would count twice too.
        self.counts = Buffers(draw.buffers if draw.recompute in (None, "policy") else ())
        self.unused = nn.Linear(2, 2) if draw.unused == "block" else None
        self.table = nn.Embedding(draw.hidden, WIDTH, sparse=True) if draw.sparse == "block" else None
        self.arms = nn.ModuleDict({"a": mlp(), "b": mlp()}) if draw.branch == "block" else None
        self.router = nn.Linear(WIDTH, 3) if draw.side_loss else None

    def forward(self, x, tokens, arms, side_losses):
        draw, weight = self.draw, self.up.weight
        if draw.constraint == "clamp_" and not draw.tied and draw.recompute in (None, "policy"):
            with torch.no_grad():
                weight.clamp_(-0.3, 0.3)
        elif draw.constraint == "data *=":
            weight.data *= torch.ones_like(weight).tril()
        elif draw.constraint == "data =":
            weight.data = weight.data.clamp(-0.3, 0.3)
        x = self.counts(x) if self.table is None else self.counts(x) + self.table(tokens)
        y = x + self.down(torch.tanh(self.up(x)))
        if self.arms is not None:
            y = by_arm(list(self.arms.values()), y, arms)
        if draw.side_loss == "list":
            side_losses.append(self.router(x).square().mean())
        elif draw.side_loss == "penalty":
            self.side_loss = self.router.weight.square().mean() + self.router.bias.square().mean()
        elif draw.side_loss:
            self.side_loss = self.router(x).square().mean()
        return y


class Awkward(L.LightningModule):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.automatic_optimization = draw, not draw.manual
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([Layer(draw), Layer(draw)])
        self.wide, self.head, self.counts = (
            nn.Linear(WIDTH, draw.hidden),
            nn.Linear(draw.hidden, 1),
            Buffers(draw.buffers),
        )
        self.table = (
            nn.Embedding(draw.hidden, WIDTH, sparse=True) if draw.sparse in ("root", "tied", "one arm") else None
        )
        self.unused = nn.Linear(2, 2) if draw.unused == "root" else Scalar() if draw.unused == "scalar" else None
        if draw.branch == "root":
            self.arms = nn.ModuleDict({"a": mlp(), "b": mlp()})
        elif draw.branch == "experts":
            self.experts = nn.ModuleList([Expert(), Expert()])
        if draw.teacher:
            self.student, self.teacher = (
                mlp() if draw.teacher == "layer" else nn.Sequential(Expert(), Expert()) for _ in range(2)
            )
            self.teacher.requires_grad_(False)
        if draw.tied == "blocks":
            self.blocks[1].up.weight = self.blocks[0].up.weight
        elif draw.tied:
            self.wide.weight = self.blocks[0].up.weight
        if draw.sparse == "tied":
            self.table.weight = self.wide.weight
        if draw.frozen:
            {"layer": self.blocks[1].down, "block": self.blocks[0], "first": self.first}[draw.frozen].requires_grad_(
                False
            )

    @torch.no_grad()
    def move_teacher(self):
        teacher, student = list(self.teacher.parameters()), list(self.student.parameters())
        if self.draw.update == "foreach":
            torch._foreach_lerp_(teacher, student, 0.5)
        for own, other in zip(teacher, student, strict=True):
            if self.draw.update == "lerp_":
                own.lerp_(other, 0.5)
            elif self.draw.update == "data.mul_":
                own.data.mul_(0.5).add_(other.data, alpha=0.5)
            elif self.draw.update == "data =":
                own.data = (own.data + other.data) / 2

    def loss(self, rows):
        draw, tokens, arms, side_losses = self.draw, rows[..., -2].long(), rows[..., -1].long(), []
        x = self.counts(self.first(rows[..., :WIDTH]))
        if draw.sparse == "one arm":
            x = by_arm([lambda x: x + self.table(tokens), lambda x: x], x, arms)
        elif self.table is not None:
            x = x + self.table(tokens)
        if draw.teacher:
            self.move_teacher()
            with torch.no_grad():
                wanted = self.teacher(rows[..., :WIDTH])
            side_losses.append((self.student(rows[..., :WIDTH]) - wanted).square().mean())
        for block in self.blocks:
            is_reentrant = draw.recompute == "reentrant" and x.requires_grad and not draw.side_loss
            if draw.recompute == "checkpoint" or is_reentrant:
                y = checkpoint(block, x, tokens, arms, side_losses, use_reentrant=is_reentrant)
            else:
                y = block(x, tokens, arms, side_losses)
            x = x if draw.side_loss == "only" and block is self.blocks[1] else y
            side_losses += [block.side_loss] if draw.side_loss not in (None, "list") else []
        if draw.branch in ("root", "experts"):
            x = by_arm(self.experts if draw.branch == "experts" else list(self.arms.values()), x, arms)
        return (self.head(torch.tanh(self.wide(x)))[..., 0] - rows[..., WIDTH]).square().mean() + sum(side_losses)

    def training_step(self, rows, batch_idx):
        if not self.draw.manual:
            return self.loss(rows)
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(rows))
        if self.draw.clip:
            self.clip_gradients(optimizer, 0.2, self.draw.clip)
        return optimizer.step()

    def on_before_optimizer_step(self, optimizer):
        if not self.draw.hook:
            return
        gradients = [each.grad for each in self.parameters() if each.grad is not None]
        if self.draw.hook == "each element":
            factors = [0.5] * len(gradients)
        else:
            norms = [each.to_dense().norm().item() for each in gradients]
            total = sum(norm**2 for norm in norms) ** 0.5
            factors = [1 / (1 + (norm if self.draw.hook == "each norm" else total)) for norm in norms]
        for gradient, factor in zip(gradients, factors, strict=True):
            gradient.mul_(factor)

    def configure_optimizers(self):
        kind, parameters = self.draw.optimizer, [p for p in self.parameters() if p.requires_grad]
        if self.draw.norms:
            return WithNorms(parameters, self.draw.norms)
        if kind == "schedule-free":
            from schedulefree import AdamWScheduleFree

            optimizer = AdamWScheduleFree(parameters, 0.02, eps=1e-2, warmup_steps=2, weight_decay=0.1)
            optimizer.train()
            return optimizer
        if kind == "adamw":
            return torch.optim.AdamW(parameters, 0.02, eps=1e-2, weight_decay=0.3)
        if kind in ("counting", "global statistic"):
            return (Counting if kind == "counting" else WithGlobalStatistic)(parameters)
        decay = 0 if self.draw.sparse else 0.1
        return torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=decay, fused=kind == "fused sgd" or None)

    def on_train_end(self):
        last_word(self.optimizers())


def last_word(optimizer):
    for method in ("eval", "pull_back"):
        getattr(optimizer, method, lambda: None)()


def build(draw, is_empty=False):
    torch.manual_seed(draw.seed)
    with torch.device("meta" if is_empty else "cpu"):
        return Awkward(draw)


def by_torch_alone(module):
    """Trains a copy on the global batches. Returns it and its optimizer."""
    module = copy.deepcopy(module)
    draw, optimizer = module.draw, module.configure_optimizers()
    for index, rows in enumerate(global_batches(), 1):
        (module.loss(rows) / draw.accumulate).backward()
        if index % draw.accumulate:
            continue
        with_gradients = [parameter for parameter in module.parameters() if parameter.grad is not None]
        for parameter in with_gradients if draw.clip else ():
            parameter.grad = parameter.grad.to_dense()
        if not draw.manual:
            module.on_before_optimizer_step(optimizer)
        if draw.clip:
            (nn.utils.clip_grad_norm_ if draw.clip == "norm" else nn.utils.clip_grad_value_)(with_gradients, 0.2)
        if draw.manual:
            module.on_before_optimizer_step(optimizer)
        optimizer.step()
        optimizer.zero_grad()
    last_word(optimizer)
    return module, optimizer
