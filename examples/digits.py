"""Trains a classifier on scikit-learn's handwritten digits, while members come and go.

    CONVOY_ADDRESS_FILE=job mpirun --enable-recovery -x CONVOY_ADDRESS_FILE -n 2 python digits.py
    python digits.py --join file:job

Kill any member, or retire it with SIGTERM. docs/elastic.md has the flags for Open MPI 5.
"""

import argparse
import hashlib
import os
import signal

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import convoy
import convoy.torch

TRAINING_IMAGES, BATCH_SIZE = 1440, 120


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a classifier while members come and go.")
    parser.add_argument("--join", metavar="WHERE", help="join a running job, without mpirun")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--least-members", type=int, default=1, help="pause while there are fewer")
    return parser.parse_args()


def load_data() -> tuple[TensorDataset, TensorDataset]:
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(classes)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    training, test = (
        TensorDataset(images[part], labels[part]) for part in order.tensor_split([TRAINING_IMAGES])
    )
    return training, test


def say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # one write, which no other member's can split


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    training, test = load_data()
    per_epoch = TRAINING_IMAGES // BATCH_SIZE

    if not arguments.join:
        torch.manual_seed(0)  # only so that runs can be compared: all get rank 0's weights anyway
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs * per_epoch)

    with convoy.join(arguments.join) if arguments.join else convoy.init_mpi() as member:
        group = member.enter() if arguments.join else member.world
        signal.signal(signal.SIGTERM, lambda *_: group.retire())
        say(f"rank {group.rank} {'joins' if arguments.join else 'starts'} as process {os.getpid()}")

        elastic = convoy.torch.Elastic(
            group, model, optimizer, scheduler, min_members=arguments.least_members
        )
        for images, labels in elastic.batches(
            training, BATCH_SIZE, arguments.epochs, num_workers=1
        ):
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            verdict = elastic.commit()
            if group.rank == 0 and verdict.removed:
                say(f"step {elastic.step}: {verdict.removed} gone, {group.size} left")
            if group.rank == 0 and verdict.committed and elastic.step % per_epoch == 0:
                say(f"epoch {elastic.step // per_epoch}: loss {loss:.4f}, {group.size} members")

    images, labels = test.tensors
    accuracy = (model(images).argmax(1) == labels).float().mean()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    digest = hashlib.sha256(weights.tobytes()).hexdigest()[:16]
    say(f"ended after {elastic.step} steps with accuracy {accuracy:.4f} and weights {digest}")


if __name__ == "__main__":
    main()
