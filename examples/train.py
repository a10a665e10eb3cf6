"""A small PyTorch training loop on random data. It knows nothing of sweepctl."""

import argparse
import itertools

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=1024)
parser.add_argument("--steps", type=int, default=0, help="0 trains for ever")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [torch.nn.Linear(2048, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 2048), torch.nn.GELU()]
model = torch.nn.Sequential(*layers, torch.nn.Linear(2048, 10)).to(device)
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)


def step():
    images = torch.randn(args.batch, 2048, device=device)
    loss = torch.nn.functional.cross_entropy(model(images), images[:, :10].argmax(dim=1))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss


step().item()
print("training")
for number in range(1, args.steps + 1) if args.steps else itertools.count(1):
    loss = step()
    if number % 20 == 0 or number == args.steps:
        print(f"step {number} images {number * args.batch} loss {loss.item():.4f}")
print(f"finished {args.steps * args.batch} images")
