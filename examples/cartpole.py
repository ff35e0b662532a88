"""Learns CartPole by PPO from collectors that come and go, and survives the learner's death.

    python cartpole.py

starts a learner and collectors as processes, kills and replaces some, and judges the result. Each
can also be run by itself, on any host, as `cartpole.py learn|collect FOLDER`.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import torch
from torch import nn

import convoy


def make_model() -> nn.ModuleDict:
    def layers(outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))

    return nn.ModuleDict({"actor": layers(2), "critic": layers(1)})


@torch.no_grad()
def play(model: nn.ModuleDict, env: gymnasium.Env[Any, Any], explores: bool) -> dict[str, Any]:
    steps, (seen, _), ended = [], env.reset(), False
    while not ended:
        chances = model["actor"](torch.from_numpy(seen)).softmax(0)
        action = int(torch.rand(()) < chances[1] if explores else chances.argmax())
        steps.append((torch.from_numpy(seen), torch.tensor(action), chances[action]))
        seen, _, fell, timed_out, _ = env.step(action)
        ended = fell or timed_out
    seens, actions, taken = (torch.stack(column) for column in zip(*steps, strict=True))
    left = torch.arange(len(steps), 0, -1) if fell else torch.full([len(steps)], torch.inf)
    return {"seen": seens, "action": actions, "chance": taken, "value": 1 - 0.98**left}


def improve(model: nn.ModuleDict, optimizer: torch.optim.Optimizer, batch: dict[str, Any]) -> None:
    advantage = batch["value"] - model["critic"](batch["seen"]).detach()[:, 0]
    advantage = (advantage - advantage.mean()) / (advantage.std() + 0.01)
    for _ in range(12):
        chances = model["actor"](batch["seen"]).softmax(1)
        ratio = chances.gather(1, batch["action"][:, None])[:, 0] / batch["chance"]
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        error = model["critic"](batch["seen"])[:, 0] - batch["value"]
        optimizer.zero_grad()
        (error.square().mean() - gain.mean()).backward()
        optimizer.step()


def learn(folder: Path) -> None:
    model, version, score = make_model(), 0, 0.0
    optimizer, checkpoint = torch.optim.Adam(model.parameters(), lr=3e-3), folder / "checkpoint"
    if checkpoint.exists():
        weights, moments, version = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    member = convoy.create(role="learner", address_file=folder / "job")
    feed = member.publisher("policy", latest=version)
    while True:
        version = feed.publish({"weights": model.state_dict(), "score": score})
        torch.save((model.state_dict(), optimizer.state_dict(), version), folder / "next")
        (folder / "next").replace(checkpoint)
        episodes: list[dict[str, Any]] = []
        while len(episodes) < 12 or sum(len(each["seen"]) for each in episodes) < 2000:
            with contextlib.suppress(convoy.PeerLostError):  # its collector died in sending it
                episode, played_with = member.recv(library=torch)
                episodes += [episode] if played_with == version else []
        score = statistics.mean(len(each["seen"]) for each in episodes)
        print(
            f"version {version}: {score:3.0f} steps, {len(member.members('collector'))} collectors"
        )
        if score < 490:
            improve(
                model, optimizer, {key: torch.cat([e[key] for e in episodes]) for key in episode}
            )


def collect(folder: Path) -> None:
    model, env = make_model(), gymnasium.make("CartPole-v1")
    member = convoy.join(folder / "job", role="collector")
    policy, state = member.subscribe("learner", "policy"), {"weights": model.state_dict()}
    while True:
        # The learner has died, or has come back with an older version. Both pass.
        with contextlib.suppress(convoy.PeerLostError, convoy.StateLostError):
            (policy.poll if policy.version else policy.fetch)(into=state)
            episode = play(model, env, explores=True)
            member.send((episode, policy.version), member.find("learner"))


def direct(folder: Path, processes: contextlib.ExitStack) -> float:
    def start(role: str) -> subprocess.Popen[bytes]:
        process = subprocess.Popen([sys.executable, "-u", __file__, role, folder])
        processes.enter_context(process)
        processes.callback(process.kill)
        return process

    def await_version(number: int) -> float:
        while True:
            with contextlib.suppress(convoy.StateLostError):
                news = policy.fetch(into=state, timeout=deadline - time.monotonic())
                if policy.version >= number:
                    return float(news["score"])

    model, deadline = make_model(), time.monotonic() + 280
    collectors, learner = [start("collect"), start("collect")], start("learn")
    member = processes.enter_context(convoy.join(folder / "job", timeout=120))
    policy, state = member.subscribe("learner", "policy"), {"weights": model.state_dict()}
    await_version(3)
    print("== Killing a collector, and starting two more", flush=True)
    collectors[0].kill()
    collectors += [start("collect"), start("collect")]
    await_version(6)
    print("== Killing the learner and another collector, and restarting the learner", flush=True)
    for process in learner, collectors[1]:
        process.kill()
        process.wait()
    start("learn")
    await_version(policy.version + 3)
    while await_version(0) < 490:
        pass
    env = gymnasium.make("CartPole-v1")
    return statistics.mean(len(play(model, env, explores=False)["seen"]) for _ in range(20))


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) == 3 and sys.argv[1] in ("learn", "collect"):
        {"learn": learn, "collect": collect}[sys.argv[1]](Path(sys.argv[2]))
    elif len(sys.argv) > 1:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        mean = direct(Path(scratch), stack)
    print(f"The policy balances for {mean:.0f} steps of 500, on 20 fresh episodes.")
    sys.exit(0 if mean >= 450 else 1)
