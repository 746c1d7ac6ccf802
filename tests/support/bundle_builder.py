"""Creates valid and invalid bundles, installs them, and reads a harness's bundle state."""

import io
import shutil
import zipfile
from itertools import count

import numpy as np
import onnx
from typer.testing import CliRunner

from edge.cli.app import app
from edge.config import load_config
from edge.updates.install import install_bundle
from edge.updates.store import BundleStore
from engines.bundle.contents import METADATA_NAME, Bundle, unpack_bundle
from engines.bundle.keys import generate_key_pair, read_private_key, read_public_key
from engines.bundle.packing import write_bundle
from engines.bundle.signature import sign_payload
from engines.runtime.manifest import compute_file_sha256, load_manifest


def run_engines_command(*arguments):
    result = CliRunner().invoke(app, ["engines", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def run_install(harness, file, **options):
    """Call the function, since the command would lower the priority of all later tests."""
    return "\n".join(install_bundle(load_config(harness.config_path), file, **options))


def read_bundle_state(harness):
    return BundleStore(harness.state_dir).read_state()


def list_bundle_audit(harness):
    return [
        row["text"]
        for row in harness.query_journal("SELECT text FROM audit WHERE subject = 'bundle' ORDER BY id")
    ]


def get_active_version(harness):
    return (active := read_bundle_state(harness).active) and active.version


def get_version_in_use(harness):
    state = read_bundle_state(harness)
    return (bundle := state.find_bundle(state.in_use)) and bundle.version


def swap_channels(models_directory):
    """Simulate a faulty export, which gives the detector one of its two input images as BGR."""
    manifest = load_manifest(models_directory)
    entry = manifest.graphs["detector"]
    for precision in entry.files:
        model = onnx.load(entry.get_path(precision))
        image_input = model.graph.input[-1]
        axis = [dimension.dim_value for dimension in image_input.type.tensor_type.shape.dim].index(3)
        for node in model.graph.node:
            node.input[:] = ["swapped" if name == image_input.name else name for name in node.input]
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2, 1, 0]), "bgr"))
        model.graph.node.insert(
            0, onnx.helper.make_node("Gather", [image_input.name, "bgr"], ["swapped"], axis=axis)
        )
        onnx.save(model, entry.get_path(precision))
        entry.sha256[precision] = compute_file_sha256(entry.get_path(precision))
    manifest.save(models_directory)


def disable_verifier(models_directory):
    """Set the verifier's output bias so that it dismisses every candidate."""
    manifest = load_manifest(models_directory)
    entry = manifest.graphs["referee"]
    model = onnx.load(entry.get_path("float"))
    (bias,) = (tensor for tensor in model.graph.initializer if tensor.name.endswith("verdict.bias"))
    bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([-30]), bias.name))
    onnx.save(model, entry.get_path("float"))
    entry.sha256 = dict.fromkeys(entry.files, compute_file_sha256(entry.get_path("float")))
    manifest.save(models_directory)


class BundleVendor:
    """Packs the shipped models once, with the real command. Other bundles are modified copies of that one."""

    def __init__(self, directory):
        self.directory = directory
        self._file_numbers = count()
        self.private_key_path = directory / "release.key"
        self.public_key_path = directory / "release.pub"
        self.first_bundle_path = directory / "1.bundle"
        run_engines_command("keygen", "--output", directory / "release")
        self.pack_output = run_engines_command(
            "pack", "--key", self.private_key_path, "--version", 1, "--output", self.first_bundle_path
        )
        self.contents = Bundle(directory / "contents")
        unpack_bundle(self.first_bundle_path, [read_public_key(self.public_key_path)], self.contents)

    @property
    def engines_config(self):
        return {"trusted_keys": [str(self.public_key_path)], "runtime": "onnxruntime", "threads": 1}

    def create_bundle(self, version, modify_models=None, key_path=None):
        """Return a new bundle's path. `modify_models` receives the models directory before signing."""
        file = self._allocate_path()
        bundle = Bundle(shutil.copytree(self.contents.directory, file.with_suffix("")))
        metadata = bundle.read_metadata().model_copy(update={"version": version})
        (bundle.directory / METADATA_NAME).write_text(metadata.model_dump_json())
        if modify_models:
            modify_models(bundle.models_directory)
        write_bundle(bundle, read_private_key(key_path or self.private_key_path), file)
        shutil.rmtree(bundle.directory)
        return file

    def sign_bytes(self, payload):
        sign_payload(
            io.BytesIO(payload), read_private_key(self.private_key_path), file := self._allocate_path()
        )
        return file

    def write_file(self, data):
        (file := self._allocate_path()).write_bytes(data)
        return file

    def create_invalid_bundles(self):
        """Return (cause of refusal, path) for each way in which a bundle can be invalid."""
        valid = self.create_bundle(9).read_bytes()
        oversized = self.write_file(valid)
        with oversized.open("r+b") as file:
            file.truncate(3_000_000_000)
        untrusted_key_path, _ = generate_key_pair(self._allocate_path())
        return [
            ("tampered", self.write_file(flip_bit(valid, len(valid) // 2))),
            ("tampered", self.write_file(flip_bit(valid, 70))),
            ("tampered", self.write_file(valid + b"\0")),
            ("truncated", self.write_file(valid[:-1])),
            ("truncated", self.write_file(valid[:50])),
            ("truncated", self.write_file(b"")),
            ("unsigned", self.write_file(valid[156:])),
            ("unsigned", self.write_file(valid[:92] + bytes(64) + valid[156:])),
            ("later format", self.write_file(flip_bit(valid, 18))),
            ("wrongly signed", self.create_bundle(9, key_path=untrusted_key_path)),
            ("oversized", oversized),
            ("oversized", self.sign_bytes(create_archive(*(f"plans/{number}" for number in range(1001))))),
            ("path-escaping", self.sign_bytes(create_archive("bundle.json", "../../../escaped"))),
            ("path-escaping", self.sign_bytes(create_archive(str(self.directory / "escaped")))),
            ("path-escaping", self.create_bundle(9, escape_models_directory)),
            ("malformed", self.sign_bytes(b"no archive")),
            ("malformed", self.sign_bytes(create_archive("bundle.json"))),
            ("failing", self.create_bundle(9, corrupt_flow_graph)),
            ("wrong answer", self.create_bundle(9, swap_channels)),
            ("unreadable", self.directory / "absent.bundle"),
        ]

    def _allocate_path(self):
        return self.directory / f"made-{next(self._file_numbers)}.bundle"


def flip_bit(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def create_archive(*names):
    with zipfile.ZipFile(payload := io.BytesIO(), "w") as members:
        for name in names:
            members.writestr(name, "{}")
    return payload.getvalue()


def corrupt_flow_graph(models_directory):
    (models_directory / "flow.onnx").write_bytes(b"torn")


def escape_models_directory(models_directory):
    manifest = load_manifest(models_directory)
    manifest.graphs["flow"].files["float"] = "../../flow.onnx"
    manifest.save(models_directory)
