"""What loops do inside a step of Elastic: it gives one process's result, or says what to change."""

import copy
import threading

import numpy
import pytest

from support import PATIENCE, found, on_each

torch = pytest.importorskip("torch", reason="no PyTorch")

from torch import nn  # noqa: E402
from torch.optim import SGD, lr_scheduler  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.data import (  # noqa: E402
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

import convoy  # noqa: E402
from convoy.torch import Elastic, _buckets  # noqa: E402

INPUTS = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))


def loss_of(model, group):
    return model(INPUTS[group.rank :: group.size]).square().mean()


def run(size, loop, model=None):
    """Runs loop(group, model) on each member, and returns the results."""
    model = network() if model is None else model

    def on_member(member):
        with member:
            return loop(member.world, copy.deepcopy(model))

    return on_each(found(size), on_member)


def check_like_one_process(loop, model=None, size=2, **tolerances):
    def trained(group, model):
        loop(group, model)
        return model.state_dict()

    (alone,), together = run(1, trained, model), run(size, trained, model)
    assert_close(together[0], alone, **tolerances)
    assert_close(together, [together[0]] * size, rtol=0, atol=0)
    return alone


def check_all_raise(match, body, size=2, **options):
    def loop(group, model):
        optimizer = SGD(model.parameters(), 0.1)
        elastic = Elastic(group, model, optimizer, **options)
        with pytest.raises(convoy.Error, match=match):
            for _ in elastic.steps(20):
                body(elastic, group, model, optimizer)

    run(size, loop)


# ---- Gradients ----


def test_gradients_are_averaged_when_backward_returns_though_autograd_shares_them():
    class Shifted(nn.Sequential):
        def forward(self, inputs):
            return (self[0](inputs) + self[1].weight.unsqueeze(0)).tanh().square().mean()

    model, inputs = Shifted(nn.Linear(4, 3), nn.Embedding(3, 3)), INPUTS.view(2, 3, 4)
    wanted = torch.autograd.grad(model(inputs), list(model.parameters()))

    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0), bucket_size=1)
        kept = []
        for step in elastic.steps(2):
            (model(inputs[group.rank][None]) * (step + 1)).backward()
            kept.append([parameter.grad for parameter in model.parameters()])
            assert_close(kept[0], wanted)
            elastic.commit()

    run(2, loop, model)


def test_a_bucket_is_averaged_while_the_backward_pass_runs(monkeypatch):
    start, mine = _buckets.Reduction._start, threading.local()

    def watched(self, bucket):
        mine.flights.append(flight := start(self, bucket))
        return flight

    monkeypatch.setattr(_buckets.Reduction, "_start", watched)

    def loop(group, model):
        mine.flights, seen = [], []
        elastic = Elastic(group, model, SGD(model.parameters(), 1), bucket_size=1)

        def between_layers(gradient):
            if asked := elastic._stepper.averager._asked:
                asked.request.wait(PATIENCE)
            if mine.flights:
                mine.flights[0].request.wait(PATIENCE)
                seen.append(mine.flights[0].flat.item())

        for _ in elastic.steps(1):
            hidden = torch.tensor(group.rank + 1.0)
            for parameter in model:
                hidden = hidden * parameter
                hidden.register_hook(between_layers)
            hidden.backward()
            elastic.commit()
        return seen[-1]

    assert run(2, loop, nn.ParameterList(torch.ones(()) for _ in range(3))) == [1.5, 1.5]


def test_the_loops_own_collectives_do_not_meet_the_buckets():
    """On one rank the buckets start before the loop's collective, and on the other after it."""

    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1), bucket_size=1)
        for _ in elastic.steps(3):
            count = numpy.ones(1)
            hidden = model[0](INPUTS[group.rank :: group.size])
            output = model[1:](hidden)
            (output if group.rank else hidden).register_hook(lambda _, c=count: group.allreduce(c))
            output.square().mean().backward()
            assert count == group.size and elastic.commit()

    check_like_one_process(loop)


def test_reentrant_checkpoints_are_averaged_once_when_the_outermost_pass_ends(monkeypatch):
    finish, calls = _buckets.Reduction.finish, []
    monkeypatch.setattr(_buckets.Reduction, "finish", lambda self: calls.append(finish(self)))

    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1), bucket_size=1)
        for _ in elastic.steps(1):
            hidden = INPUTS[group.rank :: group.size].clone().requires_grad_()
            for _ in range(3):
                hidden = checkpoint(model, hidden, use_reentrant=True)
            hidden.square().mean().backward()
            elastic.commit()

    check_like_one_process(loop, nn.Linear(4, 4))
    assert len(calls) == 1 + 2


def test_a_member_with_no_samples_follows_the_others_clipping():
    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        for _ in elastic.steps(3):
            is_last = group.rank == group.size - 1
            elastic.weigh(6 * is_last)
            if is_last:
                model(INPUTS).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            elastic.commit()

    check_like_one_process(loop, size=3)


@pytest.mark.parametrize("how", ["assigned", "deferred"])
def test_the_commit_averages_what_no_backward_pass_has(how):
    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        for _ in elastic.steps(2):
            if how == "assigned":
                (model[0].bias.grad,) = torch.autograd.grad(loss_of(model, group), model[0].bias)
            else:
                with elastic.no_sync():
                    loss_of(model, group).backward()
            elastic.commit()

    assert not check_like_one_process(loop)["0.bias"].equal(network()[0].bias)


def test_gradients_may_be_assigned_for_each_optimizer_in_turn():
    def loop(group, model):
        optimizers = [SGD(layer.parameters(), 0.1) for layer in model[::2]]
        elastic = Elastic(group, model, optimizers)
        for _ in elastic.steps(2):
            for optimizer, layer in zip(optimizers, model[::2], strict=True):
                (layer.bias.grad,) = torch.autograd.grad(loss_of(model, group), layer.bias)
                optimizer.step()
            elastic.commit()

    check_like_one_process(loop)


def test_each_averaged_pass_may_have_a_weight_of_its_own():
    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        for _ in elastic.steps(2):
            for cut in (1, 4):
                inputs = INPUTS if group.size == 1 else INPUTS.tensor_split([cut])[group.rank]
                outputs = model(inputs)
                elastic.weigh(torch.tensor(len(outputs)))
                outputs.square().mean().backward()
            elastic.commit()

    check_like_one_process(loop)


def test_dtypes_and_memory_formats_mix_under_autocast():
    model = nn.ModuleList([nn.Conv2d(2, 2, 2), nn.Linear(1, 1, dtype=torch.complex64)])
    model[0].to(memory_format=torch.channels_last)
    images = torch.randn(2, 2, 3, 3)

    def loop(group, model):
        optimizer = SGD(model[0].parameters(), 0.1, momentum=0.9, fused=True)
        elastic = Elastic(group, model, [optimizer, SGD(model[1].parameters(), 0.1)])
        for _ in elastic.steps(9):
            with torch.autocast("cpu"):
                features = model[0](images[group.rank :: group.size])
            model[1](features.reshape(-1, 1).to(torch.complex64)).abs().square().mean().backward()
            assert model[0].weight.grad.stride() == model[0].weight.stride()
            elastic.commit()

    check_like_one_process(loop, model, rtol=0, atol=0.02)


def test_a_compiled_model_trains():
    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        compiled = torch.compile(model, backend="aot_eager")
        for _ in elastic.steps(2):
            compiled(torch.tensor([0, 2])).square().mean().backward()
            elastic.commit()
        return model.state_dict()

    model = nn.Sequential(nn.Embedding(3, 4, max_norm=0.5), nn.Linear(4, 1))
    (trained,) = run(1, loop, model)
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.tensor([0, 2])).square().mean().backward()
        optimizer.step()
    assert_close(trained, model.state_dict())


# ---- Optimizers that the loop steps ----


def test_a_second_optimizer_sees_what_the_first_did_in_the_same_step():
    def turn(model, optimizers, inputs):
        for optimizer in optimizers:
            model.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

    def optimizers_of(model):
        return [torch.optim.Adam(layer.parameters(), 0.1) for layer in model[::2]]

    def loop(group, model):
        optimizers, votes = optimizers_of(model), iter([False, True, False, True])
        elastic = Elastic(group, model, optimizers)
        for _ in elastic.steps(2):
            turn(model, optimizers, INPUTS[group.rank :: 2])
            elastic.commit(next(votes))
        return model.state_dict()

    optimizers = optimizers_of(model := network())
    for _ in range(2):
        turn(model, optimizers, INPUTS)
    assert_close(run(2, loop), [model.state_dict()] * 2)


def test_a_closure_gives_the_loss_of_the_whole_batch():
    def loop(group, model):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        elastic = Elastic(group, model, optimizer)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, group)).backward()
            return loss.detach()

        for _ in elastic.steps(2):
            optimizer.step(closure)
            elastic.commit()

    check_like_one_process(loop, atol=1e-4, rtol=0)


def test_a_second_optimizer_may_accumulate_after_the_scaler_has_stepped_the_first():
    def loop(group, model):
        optimizers = [SGD(layer.parameters(), 0.1) for layer in model[::2]]
        elastic = Elastic(group, model, optimizers, scaler=(scaler := torch.amp.GradScaler("cpu")))
        for _ in elastic.steps(2):
            for optimizer in optimizers:
                model.zero_grad()
                with elastic.no_sync():
                    scaler.scale(loss_of(model, group)).backward()
                scaler.scale(loss_of(model, group)).backward()
                scaler.step(optimizer)
            scaler.update()
            elastic.commit()

    check_like_one_process(loop)


@pytest.mark.parametrize("how", ["now and then", "by fractions"])
def test_a_scheduler_that_the_loop_steps_is_left_to_it(how, member):
    def rates(is_elastic):
        optimizer = SGD((model := network()).parameters(), 0.1)
        scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)
        elastic = Elastic(member.world, model, optimizer, scheduler)
        for step in elastic.steps(6) if is_elastic else range(6):
            optimizer.step()
            if how == "by fractions":
                scheduler.step(step / 3)
            elif step % 3 == 0:
                scheduler.step()
            if is_elastic:
                elastic.commit()
            yield optimizer.param_groups[0]["lr"]

    assert list(rates(True)) == list(rates(False))


def test_a_scheduler_cannot_pass_from_the_commit_to_the_loop(member):
    scheduler = lr_scheduler.StepLR(optimizer := SGD((model := network()).parameters(), 0.1), 1)
    elastic = Elastic(member.world, model, optimizer, scheduler)
    with pytest.raises(convoy.ArgumentError, match=r"in some steps only.*`extras`"):
        for step in elastic.steps(4):
            if step == 3:
                scheduler.step()
            elastic.commit()


# ---- Steps that do not commit ----


def test_a_write_before_the_loops_own_optimizer_step_is_undone():
    def loop(group, model):
        elastic = Elastic(group, model, optimizer := SGD(model.parameters(), 0.1))
        votes = iter([True, group.size == 1, True])
        for _ in elastic.steps(2):
            loss_of(model, group).backward()
            model[0].weight.detach().mul_(0.9)
            optimizer.step()
            elastic.commit(next(votes))

    check_like_one_process(loop)


@pytest.mark.parametrize("how", ["vote", "exception", "exception in backward"])
def test_a_step_that_does_not_commit_leaves_nothing_behind(how):
    def loop(group, model):
        optimizer, scaler = SGD(model.parameters(), 0.1, momentum=0.9), torch.amp.GradScaler("cpu")
        elastic = Elastic(group, model, optimizer, scaler=scaler)

        def fail(*_):
            if group.rank == 1 and how != "vote":
                raise KeyError

        def body(spoilt):
            model.count = model.count + 1
            optimizer.param_groups[0]["lr"] /= 2
            hidden = model[0](torch.tensor([0, 1, 2]) + 3 * spoilt)
            if spoilt and how == "exception in backward":
                hidden.register_hook(fail)
            scaler.scale(model[1:](hidden).pow(3).mean()).backward()
            scaler.unscale_(optimizer)
            if spoilt:
                scaler.step(optimizer)
                scaler.update(2.0)
                fail()
            return elastic.commit(ok=not spoilt or group.rank == 0)

        for _ in elastic.steps(2):
            body(False)
            break
        before = copy.deepcopy(elastic.state_dict())
        try:
            for _ in elastic.steps(2):
                assert not body(True)
                break
        except KeyError:
            assert group.rank == 1
        numpy.testing.assert_equal(plain(elastic.state_dict()), plain(before))
        assert all(parameter.grad is None for parameter in model.parameters())
        for _ in elastic.steps(2):
            assert body(False)

    def plain(state):
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, state)

    model = nn.Sequential(nn.Embedding(6, 4, max_norm=0.1), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.register_buffer("count", torch.tensor(0))
    run(2, loop, model)


def test_a_backward_pass_that_raised_can_be_run_again_within_the_step():
    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1), bucket_size=1)
        for _ in elastic.steps(2):
            if group.rank == 1:
                hidden = model[0](INPUTS)
                hidden.register_hook(lambda _: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    model[1:](hidden).sum().backward()
                model.zero_grad()
            loss_of(model, group).backward()
            assert elastic.commit()

    check_like_one_process(loop)


def test_what_follows_a_commit_that_a_loss_spoilt_is_undone():
    def loop(group, model):
        optimizer = SGD(model.parameters(), 1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        elastic = Elastic(group, model, optimizer, extras=[scheduler])
        for step in elastic.steps(3):
            if step == 1 and group.rank == 1:
                return None
            loss_of(model, group).backward()
            elastic.commit()
            scheduler.step()
        return optimizer.param_groups[0]["lr"]

    assert run(2, loop) == [0.125, None]


def test_a_write_to_a_weight_after_a_commit_that_a_loss_spoilt_is_undone():
    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        for step in elastic.steps(3):
            if step == 1 and group.rank == 1:
                return None
            loss_of(model, group).backward()
            elastic.commit()
            model[0].weight.data.mul_(0.9)
        return model.state_dict()

    assert_close(run(2, loop)[0], run(1, loop)[0])


def test_what_follows_a_loop_is_kept_though_a_loss_spoilt_its_last_commit():
    def loop(group, model):
        elastic = Elastic(group, model, optimizer := SGD(model.parameters(), 1))
        for _ in elastic.steps(1):
            if group.rank == 1:
                return None
            assert not elastic.commit()
            break
        optimizer.param_groups[0]["lr"] = 0.5
        for _ in elastic.steps(1):
            elastic.commit()
        return optimizer.param_groups[0]["lr"]

    assert run(2, loop) == [0.5, None]


@pytest.mark.parametrize(("computes", "votes"), [(True, 10), (False, 30)])
def test_a_step_that_is_always_voted_down_ends_in_an_error(computes, votes, monkeypatch):
    monkeypatch.setattr("convoy.torch._elastic._MOST_VOTES", 30)

    def body(elastic, group, model, optimizer):
        if computes or group.rank == 0:
            loss_of(model, group).backward()
        elastic.commit(ok=group.rank == 0)

    check_all_raise(f"step 0 was voted down {votes} times", body)


def test_a_break_in_every_remaining_epoch_is_no_failure(member):
    elastic = Elastic(member.world, model := network(), SGD(model.parameters(), 1))
    for _ in range(15):
        for _ in elastic.batches(range(4), 2):
            if elastic.step == 3:
                break
            elastic.commit()
    assert elastic.step == 3


def test_a_step_that_is_voted_down_is_skipped_on_request():
    def loop(group, model):
        elastic, seen = Elastic(group, model, SGD(model.parameters(), 1), skip_after=2), []
        for batch in elastic.batches(range(6), 2, shuffle=False):
            seen.append(batch.item())
            elastic.commit(ok=seen[-1] != 3)
        return seen, elastic.step

    assert run(2, loop) == [([0, 2, 2, 4], 3), ([1, 3, 3, 5], 3)]


def test_a_fault_that_comes_again_and_again_ends_in_an_error(monkeypatch):
    def fail(self):
        raise convoy.UnreachableError("no path")

    def body(elastic, group, model, optimizer):
        loss_of(model, group).backward()
        elastic.commit()

    monkeypatch.setattr(_buckets.Reduction, "finish", fail)
    check_all_raise("step 0 failed 10 times", body)


# ---- What raises ----


@pytest.mark.parametrize("layer", [0, 2])
def test_a_drift_of_one_bit_is_found_within_eight_steps(layer):
    def body(elastic, group, model, optimizer):
        assert elastic.step <= 3 + 8
        elastic.commit()
        if elastic.step == 4 and group.rank == 1:
            model[layer].bias.data.view(torch.int32)[-1] ^= 1

    check_all_raise("ranks 0 and 1 have drifted apart", body)


def test_drift_is_allowed_on_request():
    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 1), check_drift=False)
        for _ in elastic.steps(9):
            elastic.commit()
            model[0].bias.data += group.rank
        return elastic.step

    assert run(2, loop) == [9, 9]


def clips_a_part(elastic, group, model, optimizer):
    with elastic.no_sync():
        loss_of(model, group).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def clips_a_part_and_goes_on(elastic, group, model, optimizer):
    clips_a_part(elastic, group, model, optimizer)
    loss_of(model, group).backward()


def clips_before_the_others_end(elastic, group, model, optimizer):
    for _ in range(group.rank + 1):
        loss_of(model, group).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def skips_backward(elastic, group, model, optimizer):
    if group.rank == 0:
        loss_of(model, group).backward()


def weighs_late(elastic, group, model, optimizer):
    loss_of(model, group).backward()
    elastic.weigh(3)


def weighs_each_deferred_pass(elastic, group, model, optimizer):
    for weight in (1, 2):
        with elastic.no_sync():
            elastic.weigh(weight)
            loss_of(model, group).backward()


def clears_gradients(elastic, group, model, optimizer):
    loss_of(model, group).backward()
    optimizer.zero_grad()


def zeroes_gradients(elastic, group, model, optimizer):
    loss_of(model, group).backward()
    model.zero_grad(set_to_none=False)


def steps_now_and_then(elastic, group, model, optimizer):
    loss_of(model, group).backward()
    if elastic.step % 4 == 3:
        optimizer.step()


def steps_on_one_rank(elastic, group, model, optimizer):
    loss_of(model, group).backward()
    if group.rank == 0:
        optimizer.step()


def steps_inside_backward(elastic, group, model, optimizer):
    model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    loss_of(model, group).backward()


def hides_its_scaler(elastic, group, model, optimizer):
    scaler = torch.amp.GradScaler("cpu", 1e38)
    scaler.scale(1e9 * loss_of(model, group)).backward()
    scaler.step(optimizer)


def hides_its_scaler_behind_the_commit(elastic, group, model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, group)).backward()
    elastic.commit()
    scaler.step(optimizer)


def clips_after_the_commit(elastic, group, model, optimizer):
    loss_of(model, group).backward()
    elastic.commit()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()


def freezes_on_one_rank(elastic, group, model, optimizer):
    model[0].requires_grad_(group.rank == 0)
    loss_of(model, group).backward()


def writes_to_a_weight(elastic, group, model, optimizer):
    model[2].bias.detach().mul_(0.9)
    elastic.commit(ok=False)


def writes_before_its_first_step(elastic, group, model, optimizer):
    model[2].bias.detach().mul_(0.9)
    optimizer.step()
    elastic.commit(ok=False)
    pytest.fail("the write went unnoticed")


def grows_a_buffer(elastic, group, model, optimizer):
    model.register_buffer("cache", torch.zeros(1 + group.rank))


def makes_a_buffer_on_one_rank(elastic, group, model, optimizer):
    model.register_buffer("cache", torch.zeros(1) if group.rank else None)


def keeps_the_graph(elastic, group, model, optimizer):
    loss_of(model, group).backward(create_graph=True)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (clips_a_part, "only after a backward pass outside no_sync"),
        (clips_a_part_and_goes_on, "only after a backward pass outside no_sync"),
        (clips_before_the_others_end, "but the last under no_sync"),
        (skips_backward, "rank 1 ran no backward pass.*weigh"),
        (weighs_late, "before the backward pass"),
        (weighs_each_deferred_pass, "give their total"),
        (clears_gradients, "remove zero_grad"),
        (zeroes_gradients, "remove zero_grad"),
        (steps_now_and_then, "accumulate within one step"),
        (steps_on_one_rank, "call it on all"),
        (steps_inside_backward, "do not step an optimizer inside it"),
        (hides_its_scaler, "pass it as `scaler`"),
        (hides_its_scaler_behind_the_commit, "as `scaler`"),
        (clips_after_the_commit, "move the call before commit"),
        (freezes_on_one_rank, "requires_grad"),
        (writes_to_a_weight, "`2.bias`.*after commit"),
        (writes_before_its_first_step, "`2.bias`.*after commit"),
        (grows_a_buffer, "plain attribute"),
        (makes_a_buffer_on_one_rank, "plain attribute"),
        (keeps_the_graph, "use torch.autograd.grad"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_loop_that_cannot_be_followed_is_told_what_to_change(mistake, remedy):
    def body(elastic, *rest):
        mistake(elastic, *rest)
        elastic.commit()

    check_all_raise(remedy, body)


@pytest.mark.parametrize("part", ["scheduler", "scaler"])
def test_a_second_step_after_the_commit_is_refused(part, member):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    scheduler = lr_scheduler.StepLR(optimizer := SGD(model.parameters(), 0.1), 1)
    elastic = Elastic(member.world, model, optimizer, scheduler, scaler=scaler)
    with pytest.raises(convoy.ArgumentError, match=f"commit.*{part}"):
        for _ in elastic.steps(1):
            scaler.scale(loss_of(model, member.world)).backward()
            elastic.commit()
            if part == "scheduler":
                scheduler.step()
            else:
                scaler.step(optimizer)
                scaler.update()


# ---- Batches ----


def batches_of(member, calls, **options):
    elastic, seen = Elastic(member.world, model := network(), SGD(model.parameters(), 1)), []
    for epochs in calls:
        for batch in elastic.batches(range(7), epochs=epochs, **options):
            seen.append(batch.tolist())
            elastic.commit()
    return seen


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 3},
        lambda: {"batch_size": 3, "sampler": WeightedRandomSampler(range(1, 8), 6)},
        lambda: {"batch_size": 3, "sampler": RandomSampler(range(7), generator=torch.Generator())},
        lambda: {"batch_sampler": BatchSampler(RandomSampler(range(7)), 3, True)},
    ],
    ids=["shuffled", "weighted", "generator", "batch_sampler"],
)
def test_epochs_differ_and_do_not_depend_on_how_they_are_called_for(options, member):
    whole = batches_of(member, [3], **options())
    assert len(whole) == 6 and whole[:2] != whole[2:4]
    for calls in ([1, 1, 1], [1, 2, 3]):
        torch.rand(1)
        assert batches_of(member, calls, **options()) == whole


def test_the_last_batch_is_kept_on_request_though_some_get_none_of_it():
    def loop(group, model):
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        for inputs in elastic.batches(INPUTS, 5, epochs=2, drop_last=False):
            model(inputs).square().mean().backward()
            elastic.commit()
        assert elastic.step == 4

    check_like_one_process(loop, size=3)


def test_nothing_is_loaded_while_there_are_too_few_members(member, monkeypatch):
    pauses, loads = [], []

    def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == 3:
            member.world.retire()

    monkeypatch.setattr("time.sleep", pause)
    elastic = Elastic(member.world, model := network(), SGD(model.parameters(), 1), min_members=2)
    assert list(elastic.batches(range(4), 2, collate_fn=loads.append)) == []
    assert (len(pauses), loads) == (3, [])


@pytest.mark.parametrize("kind", [None, numpy.array, torch.tensor])
def test_members_with_different_batches_raise(kind):
    def loop(group, model):
        sampler = kind and kind(range(group.rank, group.rank + 8))
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        with pytest.raises(convoy.MismatchError, match="same data set, sampler and seed"):
            for _ in elastic.batches(range(100), 4, seed=group.rank, sampler=sampler):
                elastic.commit()

    run(2, loop)


def test_a_loop_with_growing_totals_of_epochs_resumes_from_a_step(member):
    elastic, seen = Elastic(member.world, model := network(), SGD(model.parameters(), 1)), []
    elastic.step = 3
    for epoch in range(3):
        for batch in elastic.batches(range(7), 3, epoch + 1):
            seen.append(batch.tolist())
            elastic.commit()
    assert seen == batches_of(member, [3], batch_size=3)[3:]


def test_batches_refuses_what_it_cannot_share(member):
    with pytest.raises(convoy.ArgumentError, match="is a total"):
        batches_of(member, [2, 2], batch_size=3)
    with pytest.raises(convoy.ArgumentError, match="remove the DistributedSampler"):
        batches_of(member, [1], batch_size=3, sampler=DistributedSampler(range(7), 2, 0))
    with pytest.raises(convoy.ArgumentError, match="not 1 to 7"):
        batches_of(member, [1], batch_size=8)
    elastic = Elastic(member.world, model := network(), SGD(model.parameters(), 1))
    with pytest.raises(convoy.ArgumentError, match="not the DataLoader"):
        next(elastic.batches(DataLoader(range(7)), 3))
    elastic.step = 5
    assert list(elastic.batches(range(7), 3)) == []
    with pytest.raises(convoy.ArgumentError, match="load_state_dict"):
        next(elastic.batches(range(7), 3))


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("saved_at", [3, 4])
def test_a_checkpoint_resumes_a_program_that_acts_between_epochs(saved_at, tmp_path):
    def loop(group, model):
        optimizer = SGD(model[2].parameters(), 0.1, momentum=0.9)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        elastic = Elastic(group, model, optimizer, extras=[scheduler])
        if group.size > 1 and group.rank == 0:
            elastic.load_state_dict(torch.load(tmp_path / "saved"))
        for epoch in range(3):
            if epoch == 1:
                optimizer.add_param_group({"params": model[0].parameters()})
            for inputs in elastic.batches(INPUTS, 3):
                assert group.size == 1 or elastic.step >= saved_at
                model(inputs).square().mean().backward()
                if elastic.commit() and elastic.step == saved_at:
                    torch.save(elastic.state_dict(), tmp_path / "saved")
            scheduler.step()

    check_like_one_process(loop)


def test_buffers_of_any_shape_follow_rank_0_and_are_undone():
    model = network()
    model.register_buffer("empty", torch.empty(0, 3))
    model.register_buffer("transposed", torch.arange(6.0).view(2, 3).T)
    model.register_buffer("lone", torch.tensor(0))

    def loop(group, model):
        elastic, votes = Elastic(group, model, SGD(model.parameters(), 0.1)), iter([False, True])
        for _ in elastic.steps(1):
            model.transposed += 1 + group.rank
            model.lone += 1 + group.rank
            loss_of(model, group).backward()
            elastic.commit(next(votes))
        return model.empty.shape, model.transposed.T.tolist(), model.lone.item()

    assert run(2, loop, model) == [((0, 3), [[1, 2, 3], [4, 5, 6]], 1)] * 2


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.parametrize("kind", ["scripted", "inference"])
def test_buffers_that_are_hard_to_write_follow_rank_0_and_are_undone(kind):
    models = [nn.BatchNorm1d(4) for _ in range(2)]
    if kind == "inference":
        for model in models:
            with torch.inference_mode():
                model.register_buffer("cache", torch.ones(2), persistent=False)
    elif hasattr(torch.jit, "script"):
        models = [torch.jit.script(model) for model in models]

    def loop(group, _):
        model, votes = models[group.rank], iter([False, True])
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        for _ in elastic.steps(1):
            loss_of(model, group).backward()
            elastic.commit(next(votes))
        return model.running_mean

    assert_close(run(2, loop), [INPUTS[::2].mean(0) / 10] * 2)


def test_buffers_that_a_state_dict_omits_are_rank_0s_from_the_start():
    def loop(group, model):
        model[0].register_buffer("shift", torch.tensor(1.0 + group.rank), persistent=False)
        model.register_buffer("cache", torch.ones(1 + group.rank), persistent=False)
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        for _ in elastic.steps(1):
            (loss_of(model, group) * model[0].shift * model.cache.sum()).backward()
            elastic.commit()

    check_like_one_process(loop)


def test_a_phase_that_a_break_ended_is_not_run_again(member):
    def program(state):
        model, phases = network(), []
        group = member.create_group([member.id])
        elastic = Elastic(group, model, SGD(model.parameters(), 0.1))
        if state:
            elastic.load_state_dict(state)
        for phase, total in enumerate([100, 4]):
            for step in elastic.steps(total):
                phases.append(phase)
                loss_of(model, group).backward()
                elastic.commit()
                if step == 1:
                    break
                if step == 2:
                    state = copy.deepcopy(elastic.state_dict())
        return phases, state

    phases, state = program(None)
    assert (phases, program(state)[0]) == ([0, 0, 1, 1], [1])
