"""ImageNet backbones, from timm's safetensors files."""

from pathlib import Path

import numpy as np

from calibration.errors import InputError
from engines.decor.training.graph_builder import GraphWriter

HUB_NAMES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "vgg16": "timm/vgg16.tv_in1k",
    "vgg19": "timm/vgg19.tv_in1k",
}
WEIGHTS_FILE = "model.safetensors"
IMAGENET_MEAN = np.array([123.675, 116.28, 103.53], np.float32)[:, None, None]
IMAGENET_STD = np.array([58.395, 57.12, 57.375], np.float32)[:, None, None]
NORM_EPSILON = 1e-5
# The number of convolutions before each of the first four pooling layers.
VGG_DEPTHS = {"vgg16": (2, 2, 3, 3), "vgg19": (2, 2, 4, 4)}


def fetch_weights(name: str) -> Path:
    """Check the hub's local cache first, so that only the first use needs network access."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(HUB_NAMES[name], WEIGHTS_FILE)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(HUB_NAMES[name], WEIGHTS_FILE))
    except OSError as error:
        raise InputError(
            f"{HUB_NAMES[name]} can't be fetched from the Hugging Face hub ({type(error).__name__}). "
            f"Download its {WEIGHTS_FILE} elsewhere, and give its directory as --weights."
        ) from error


class PretrainedBackbone:
    def __init__(self, name: str, directory: Path | None = None) -> None:
        self.name = name
        self._path = directory / WEIGHTS_FILE if directory else fetch_weights(name)
        # Fail now if the file is missing or holds another architecture.
        self._read_tensors("features.0" if name in VGG_DEPTHS else "conv1", "weight")

    def write_vgg_pool4(self, writer: GraphWriter) -> str:
        """Add VGG up to pool4, and return its output: 512 channels with a stride of 16."""
        tensor = self._add_normalisation(writer)
        # The index in timm's `features`, which counts ReLU and pooling layers too.
        index = 0
        for depth in VGG_DEPTHS[self.name]:
            for _ in range(depth):
                weights, bias = self._read_tensors(f"features.{index}", "weight", "bias")
                tensor = writer.add_node("Relu", writer.add_conv(tensor, weights, bias, pad=1))
                index += 2
            tensor = writer.add_pooling(tensor, "Max", (2, 2))
            index += 1
        return tensor

    def write_resnet_stages(self, writer: GraphWriter) -> list[str]:
        """Add ResNet's first two stages, on the half-size image. Their outputs have strides of 8 and 16."""
        half_size = writer.add_pooling(self._add_normalisation(writer), "Average", (2, 2))
        tensor = writer.add_node("Relu", self._add_conv_with_norm(writer, half_size, "conv1", "bn1", 2))
        tensor = writer.add_node("MaxPool", tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        block_outputs = []
        for block, stride in (("layer1.0", 1), ("layer1.1", 1), ("layer2.0", 2), ("layer2.1", 1)):
            residual = writer.add_node(
                "Relu", self._add_conv_with_norm(writer, tensor, f"{block}.conv1", f"{block}.bn1", stride)
            )
            residual = self._add_conv_with_norm(writer, residual, f"{block}.conv2", f"{block}.bn2", 1)
            if stride > 1:
                tensor = self._add_conv_with_norm(
                    writer, tensor, f"{block}.downsample.0", f"{block}.downsample.1", stride
                )
            tensor = writer.add_node("Relu", writer.add_node("Add", residual, tensor))
            block_outputs.append(tensor)
        return block_outputs[1::2]

    def _add_normalisation(self, writer: GraphWriter) -> str:
        return writer.add_node("Div", writer.add_node("Sub", writer.image, IMAGENET_MEAN), IMAGENET_STD)

    def _add_conv_with_norm(self, writer: GraphWriter, source: str, conv: str, norm: str, stride: int) -> str:
        """Add the convolution `conv`, with the batch normalisation `norm` folded into it."""
        (weights,) = self._read_tensors(conv, "weight")
        gain, bias, mean, variance = self._read_tensors(norm, "weight", "bias", "running_mean", "running_var")
        gain = gain / np.sqrt(variance + NORM_EPSILON)
        pad = weights.shape[-1] // 2
        return writer.add_conv(source, weights * gain[:, None, None, None], bias - mean * gain, stride, pad)

    def _read_tensors(self, layer: str, *parameter_names: str) -> list[np.ndarray]:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self._path, "np") as file:
                return [file.get_tensor(f"{layer}.{name}") for name in parameter_names]
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self._path}: the file is missing, damaged or not {self.name} ({error}). "
                f"Use the {WEIGHTS_FILE} of {HUB_NAMES[self.name]}."
            ) from error
