"""Random small models and training loops, each written twice: for one process, and for Elastic."""

import contextlib
import random
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset, TensorDataset

from convoy.torch import Elastic

WIDTH, WORDS, EPOCHS = 4, 12, 3


def recipe(seed):
    draw = random.Random(seed)

    def maybe(chance=0.3):
        return draw.random() < chance

    it = SimpleNamespace(
        seed=seed,
        batch_size=draw.choice([2, 5, 7]),  # 2 leaves some members without samples
        source=draw.choice(["tensors", "sampler", "stream", "steps"]),
        call_each_epoch=maybe(0.5),
        bucket_size=draw.choice([1, 150, 1 << 20]),
        max_norm=draw.choice([None, None, 1.0]),
        tied=maybe(),
        routed=maybe(0.5),
        checkpoint=draw.choice([None, "reentrant", "nested", "plain"]),
        thaw_at=draw.choice([None, 0, 4]),
        tokens=maybe(),
        passes=draw.choice(["one", "one", "no_sync", "synced", "uneven"]),
        clip=maybe(0.5),
        scaler=maybe(),
        optimizers=draw.choice([["sgd"], ["adam"], ["sgd", "adam"]]),
        scheduler=draw.choice([None, "step", "plateau", "epoch"]),
        leftover=draw.choice([None, None, "before", "after"]),
    )
    it.sparse = maybe() and not (it.clip or it.scaler or it.tied)
    it.call_each_epoch |= it.scheduler == "epoch"
    if it.passes == "uneven" and it.max_norm and it.tied:
        it.passes = "no_sync"  # the result would depend on how one process cuts up the batch
    return it


class Model(nn.Module):
    def __init__(self, it):
        super().__init__()
        self.it = it
        self.words = nn.Embedding(WORDS, WIDTH, max_norm=it.max_norm, sparse=it.sparse)
        self.offset = nn.Parameter(torch.randn(WIDTH))
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.shared = nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head = nn.Linear(WIDTH, WORDS)
        if it.tied:
            self.head.weight = self.words.weight
        self.register_buffer("turns", torch.tensor(0))
        self.double()

    def block(self, hidden, depth):
        def inner(hidden):
            return self.block(hidden, depth - 1) if depth else self.shared(hidden).tanh()

        if not self.it.checkpoint:
            return inner(hidden)
        return checkpoint(inner, hidden, use_reentrant=self.it.checkpoint != "plain")

    def forward(self, words):
        """The loss of each sample."""
        hidden = self.frozen(self.words(words) + self.offset)
        for _ in range(2):
            hidden = self.block(hidden, int(self.it.checkpoint == "nested"))
        if self.it.routed:
            pairs = zip(words.tolist(), hidden, strict=True)
            hidden = torch.stack([self.experts[word % 4](row) for word, row in pairs])
        logits = self.head(hidden * (1 + self.turns / 20))
        return nn.functional.cross_entropy(logits, (words + 1) % WORDS, reduction="none")


class Stream(IterableDataset):
    def __init__(self, words):
        self.words = words

    def __iter__(self):
        return ((word,) for word in self.words)


class Average:
    """An extra, which the loop updates inside the step."""

    def __init__(self):
        self.value = torch.zeros(WIDTH, dtype=torch.float64)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value.copy_(state["value"])


class Training:
    def __init__(self, it, weight_seed):
        self.it = it
        generator = torch.Generator().manual_seed(it.seed)
        self.words = torch.randint(WORDS, [3 * it.batch_size + 1], generator=generator)
        torch.manual_seed(weight_seed)
        self.model, self.average = Model(it), Average()
        table = self.model.words.weight
        rest = [p for p in self.model.parameters() if p is not table or not it.sparse]
        make = {
            "sgd": lambda part: torch.optim.SGD(part, 0.1, momentum=0.9, weight_decay=0.01),
            "adam": lambda part: torch.optim.AdamW(part, 0.02, eps=1e-4),
        }
        count = len(it.optimizers)
        self.optimizers = [make[name](rest[i::count]) for i, name in enumerate(it.optimizers)]
        if it.sparse:
            self.optimizers.append(torch.optim.SparseAdam([table], 0.02, eps=1e-4))
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2, enabled=it.scaler)
        schedulers, first = torch.optim.lr_scheduler, self.optimizers[0]
        if it.scheduler == "plateau":
            self.scheduler = schedulers.ReduceLROnPlateau(first, factor=0.7, patience=0)
        else:
            self.scheduler = it.scheduler and schedulers.StepLR(first, 2, 0.7)

    def batch(self, step):
        words = self.words.flip(0) if self.it.source == "sampler" else self.words
        return words[step % 3 * self.it.batch_size :][: self.it.batch_size]

    def counts(self, words):
        """Of tokens in each sample."""
        return (words % 3 + 1 if self.it.tokens else torch.ones_like(words)).double()

    def before_backward(self, step):
        if step == self.it.thaw_at:
            self.model.frozen.requires_grad_(True)
        self.model.turns += 1
        self.average.value.lerp_(self.model.offset.detach(), 0.5)

    def backward(self, words, total, step):
        loss = (self.model(words) * self.counts(words)).sum() / total
        overflows = self.it.scaler and step == 2 and self.batch(step)[0] in words
        self.scaler.scale(loss * torch.inf if overflows else loss).backward()
        return loss.detach()

    def clip(self):
        if self.it.clip:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)

    def update(self):
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        if self.it.scheduler == "step":
            self.scheduler.step()
        self.model.zero_grad()

    def result(self):
        state = self.model.state_dict() | self.average.state_dict()
        state["scale"] = torch.tensor(self.scaler.get_scale())
        state["rate"] = torch.tensor(self.optimizers[0].param_groups[0]["lr"])
        return {name: tensor.numpy() for name, tensor in state.items()}

    def alone(self):
        for step in range(3 * EPOCHS):
            words = self.batch(step)
            self.before_backward(step)
            passes = 2 if self.it.passes in ("no_sync", "synced") else 1
            total = passes * self.counts(words).sum()
            loss = sum(self.backward(words, total, step) for _ in range(passes))
            self.clip()
            self.update()
            if self.it.scheduler == "plateau":
                self.scheduler.step(loss)
            if self.it.scheduler == "epoch" and step % 3 == 2:
                self.scheduler.step()
        return self.result()

    def shares(self, elastic, group):
        it = self.it
        for epoch in range(EPOCHS) if it.call_each_epoch else [EPOCHS - 1]:
            if it.source == "steps":
                for step in elastic.steps(3 * (epoch + 1)):
                    yield self.batch(step)[group.rank :: group.size]
            else:
                options = {
                    "tensors": {"shuffle": False},
                    "sampler": {"sampler": range(len(self.words))[::-1]},
                    "stream": {},
                }[it.source]
                data = (Stream if it.source == "stream" else TensorDataset)(self.words)
                epochs = 1 if it.call_each_epoch else EPOCHS
                for (words,) in elastic.batches(data, it.batch_size, epochs, **options):
                    yield words
            if group.rank < 0:
                return
            if it.scheduler == "epoch":
                self.scheduler.step()

    def together(self, group, disturb):
        """`disturb` is told where the step stands. It may kill, or return true for a vote of no."""
        it, by_epoch = self.it, self.it.scheduler == "epoch"
        elastic = Elastic(
            group,
            self.model,
            self.optimizers,
            None if by_epoch else self.scheduler,
            scaler=self.scaler,
            extras=[self.average, self.scheduler] if by_epoch else [self.average],
            bucket_size=it.bucket_size,
        )
        self.model.offset.register_hook(lambda _: disturb(elastic.step, "backward") or None)
        for words in self.shares(elastic, group):
            step = elastic.step
            if disturb(step, "start"):
                elastic.commit(ok=False)
                continue
            self.before_backward(step)
            total = self.counts(words).sum()
            if it.tokens or it.source == "steps":
                elastic.weigh(total)
            if not len(words):  # its weight is 0
                words, total = self.batch(step)[:1], 1
            parts = {"one": [words], "uneven": words.split(1)}.get(it.passes, [words, words])
            total = total * (2 if it.passes in ("no_sync", "synced") else 1)
            # Where nothing changes the gradients afterwards, any number of passes may average them.
            defers = it.passes == "no_sync" or (it.passes == "uneven" and (it.clip or it.scaler))
            loss = 0
            for index, part in enumerate(parts, 1):
                deferred = defers and index < len(parts)
                with elastic.no_sync() if deferred else contextlib.nullcontext():
                    loss += self.backward(part, total, step)
            self.clip()
            if it.leftover == "before":
                self.update()
            metric = loss if it.scheduler == "plateau" else None
            elastic.commit(ok=not disturb(step, "commit"), metric=metric)
            if it.leftover == "after":
                for optimizer in self.optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            disturb(step, "end")
        return elastic.step, self.result()
