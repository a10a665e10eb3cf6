"""On a GPU, read-only: record uneven PyTorch jobs for `benchmarks.tuner.control` to replay.

    python -m benchmarks.record_uneven FOLDER [KIND ...]

Each kind leaves KIND-counters.csv, with the card's readings about eight times a second, and KIND-work.csv, with the
job's own log on the same monotonic clock. The models have random weights.
"""

import csv
import random
import subprocess
import sys
import time
from pathlib import Path

from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import Activity

JOB_S = 70
PERIOD_S = 0.12


def embedding(torch, nn):
    """Documents of uneven length through an encoder, with tokenising on the host between batches."""
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = nn.TransformerEncoder(layer, 24).cuda().half().eval()
    while True:
        length, count = random.choice([64, 128, 256, 512]), random.choice([32, 64, 128, 256])
        time.sleep(length * count * 1.2e-6)
        with torch.no_grad():
            model(torch.randn(count, length, 1024, device="cuda", dtype=torch.half)).mean(1).cpu()
        yield length * count


def segmentation(torch, nn):
    """A convolutional net whose loader stalls now and then, and which validates every hundred steps."""
    blocks = [one for _ in range(8) for one in (nn.Conv2d(96, 96, 3, padding=1), nn.BatchNorm2d(96), nn.ReLU())]
    model = nn.Sequential(nn.Conv2d(3, 96, 3, padding=1), *blocks).cuda()
    optimiser = torch.optim.AdamW(model.parameters())
    while True:
        for step in range(130):
            images = torch.rand(16, 3, 256, 256).cuda()
            if random.random() < 0.06:
                time.sleep(random.expovariate(1 / 0.3))
            with torch.autocast("cuda"), torch.set_grad_enabled(step < 100):
                loss = model(images).square().mean()
            if step < 100:
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
            loss.item()
            yield len(images)


def diffusion(torch, nn):
    """Thirty denoising steps for a batch of images, which are then encoded and saved on the host."""
    layer = nn.TransformerEncoderLayer(1152, 16, 4608, batch_first=True)
    model = nn.TransformerEncoder(layer, 28).cuda().half().eval()
    while True:
        count = random.choice([4, 8, 16])
        latent = torch.randn(count, 1024, 1152, device="cuda", dtype=torch.half)
        with torch.no_grad():
            for _ in range(30):
                latent = latent - 0.01 * model(latent)
        latent.cpu()
        time.sleep(0.05 * count)
        yield count


def recommender(torch, nn):
    """Large embedding tables under a small net, with batches of uneven size and a checkpoint now and then."""
    table = nn.EmbeddingBag(4_000_000, 128, mode="sum").cuda()
    net = nn.Sequential(nn.Linear(128, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1)).cuda()
    optimiser = torch.optim.Adagrad([*table.parameters(), *net.parameters()])
    while True:
        for _ in range(400):
            count = random.choice([16, 32, 64, 128]) * 1024
            loss = net(table(torch.randint(4_000_000, (count, 40), device="cuda"))).square().mean()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            loss.item()
            yield count
        table.weight.cpu()


def speech(torch, nn):
    """A recurrent net with a CTC loss, on utterances of uneven length whose features are made on the host."""
    model, head = nn.LSTM(160, 1024, 4, batch_first=True, bidirectional=True).cuda(), nn.Linear(2048, 64).cuda()
    optimiser = torch.optim.Adam([*model.parameters(), *head.parameters()])
    while True:
        frames = random.randint(100, 800)
        features = torch.fft.rfft(torch.randn(96, frames, 318)).abs().log1p().cuda()
        scores = head(model(features)[0]).log_softmax(-1).transpose(0, 1)
        labels = torch.randint(1, 64, (96, frames // 8), device="cuda")
        nn.functional.ctc_loss(scores, labels, [frames] * 96, [frames // 8] * 96).backward()
        optimiser.step()
        optimiser.zero_grad()
        torch.cuda.synchronize()
        yield frames


def graph(torch, nn):
    """Message passing on subgraphs of uneven size, which the host samples."""
    features = torch.randn(2_000_000, 256, device="cuda")
    layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(3)).cuda()
    optimiser = torch.optim.Adam(layers.parameters())
    while True:
        nodes = random.choice([100, 200, 400]) * 1000
        sources, targets = torch.randint(nodes, (2, 10 * nodes)).cuda()
        state = features[torch.randint(len(features), (nodes,), device="cuda")]
        for layer in layers:
            state = layer(state + torch.zeros_like(state).index_add(0, targets, state[sources]) / 10).relu()
        state.square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        torch.cuda.synchronize()
        yield nodes


def spectral(torch, nn):
    """A pseudo-spectral solver in double precision, with a snapshot that the host analyses after uneven spans."""
    field = torch.rand(384, 384, 384, device="cuda", dtype=torch.double)
    damping = torch.rand(384, 384, 193, device="cuda", dtype=torch.double)
    while True:
        for _ in range(steps := random.randint(100, 700)):
            field = torch.fft.irfftn(torch.fft.rfftn(field + 0.1 * field.sin()) * damping).tanh()
        field.cpu().square().mean()
        yield steps


JOBS = {job.__name__: job for job in (embedding, segmentation, diffusion, recommender, speech, graph, spectral)}


def work(kind):
    import torch

    random.seed(1)
    print("t_s,what,amount,latency_s")
    began_s = None
    for amount in JOBS[kind](torch, torch.nn):
        began_s = began_s or time.monotonic()
        print(f"{time.monotonic():.4f},items,{amount},")
        if time.monotonic() - began_s > JOB_S:
            return


def record(kind, folder):
    [gpu] = backend_for().open([0], with_clocks=False)
    counters = backend_for().counters(gpu)
    counters.read()
    with (folder / f"{kind}-work.csv").open("w") as log, (folder / f"{kind}-counters.csv").open("w") as file:
        job = subprocess.Popen([sys.executable, "-m", __spec__.name, "--job", kind], stdout=log)
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["t_s", "energy_mj", "sm_mhz", "gpu_util_pct", "memory_util_pct", *Activity._fields])
        while job.poll() is None:
            time.sleep(PERIOD_S)
            activity, state = counters.read() or Activity(), gpu.state()
            readings = state.graphics_mhz, state.utilization_pct, state.memory_utilization_pct
            shares = [round(pct or 0.0, 2) for pct in activity]
            writer.writerow([f"{time.monotonic():.4f}", round(1000 * gpu.energy_j()), *readings, *shares])
    print(kind, "ended with status", job.returncode)


if __name__ == "__main__":
    if sys.argv[1] == "--job":
        work(sys.argv[2])
    else:
        for name in sys.argv[2:] or JOBS:
            record(name, Path(sys.argv[1]))
