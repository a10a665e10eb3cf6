"""A small PyTorch inference server. POST /infer {"seed": 1, "rows": 512} classifies that many random rows."""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--width", type=int, default=2048)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [part for _ in range(6) for part in (torch.nn.Linear(args.width, args.width), torch.nn.GELU())]
model = torch.nn.Sequential(*layers).to(device).eval()


@torch.inference_mode()
def infer(seed, rows):
    generator = torch.Generator(device).manual_seed(seed)
    return int(model(torch.randn(rows, args.width, device=device, generator=generator)).sum(dim=0).argmax())


class Handler(BaseHTTPRequestHandler):
    def reply(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def do_GET(self):
        self.reply({"ready": True})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply({"label": infer(request["seed"], request["rows"])})

    def log_message(self, *_):
        """Requests are not logged."""


infer(0, 8)
HTTPServer(("127.0.0.1", args.port), Handler).serve_forever()
