"""anomalib's PatchCore with ResNet-18 and its default settings, for benchmarks/decor.py.

python patchcore.py IMAGES.npz SIDE_PX
"""

import json
import sys
import time

import numpy as np
import torch
from anomalib.models import Patchcore

torch.manual_seed(0)
torch.set_num_threads(1)
images = np.load(sys.argv[1])
side_px = int(sys.argv[2])
preprocess = Patchcore.configure_pre_processor((side_px, side_px)).transform
model = Patchcore(backbone="resnet18").model


def run_model(pixels: np.ndarray):
    return model(preprocess(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255))


with torch.no_grad():
    model.train().feature_extractor.eval()
    for pixels in images["good"]:
        run_model(pixels)
    model.subsample_embedding(0.1)
    model.eval()
    scans = images["scans"]
    start_s = time.process_time()
    scores = [float(run_model(pixels).pred_score) for pixels in scans]
print(json.dumps({"scores": scores, "ms": 1000 * (time.process_time() - start_s) / len(scans)}))
