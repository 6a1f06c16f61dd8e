"""Run a model in ONNX Runtime and in OpenVINO, from one ONNX export and with torch's number of threads."""

import hashlib
import importlib.metadata
import importlib.util
import os
import pathlib

import torch

ONNX_RUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"
HOW_TO_GET = "`make engines` installs ONNX Runtime and OpenVINO"
EXPORTS = pathlib.Path(__file__).parents[1] / "build" / "onnx"

# Both report home as they are imported, unless these are set. With them, neither writes an identifier.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")


def are_installed():
    return all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript", "openvino")))


def export_path(model, args):
    """Changes with the model's layers and weights, the inputs' shapes, and the exporter's version."""
    versions = [importlib.metadata.version(name) for name in ("torch", "transformers")]
    digest = hashlib.sha256(repr((versions, model, [(arg.shape, arg.dtype) for arg in args])).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return EXPORTS / f"{digest.hexdigest()[:16]}.onnx"


def exported(model, args):
    path = export_path(model, args)
    if not path.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.onnx")
        torch.onnx.export(model, args, unfinished, external_data=False, verbose=False)
        unfinished.rename(path)
    return path


def in_onnx_runtime(path):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def in_openvino(path, precision):
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than torch has
        "INFERENCE_PRECISION_HINT": precision,  # left alone, it picks bfloat16 where the processor has it
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


ENGINES = {
    "float32": {ONNX_RUNTIME: in_onnx_runtime, OPENVINO: lambda path: in_openvino(path, "f32")},
    "bfloat16": {OPENVINO: lambda path: in_openvino(path, "bf16")},
}


def calls(model, args, dtype):
    """For each engine that computes in `dtype`, a function that runs the float32 `model` on `args`."""
    path, arrays = exported(model, args), [arg.numpy() for arg in args]
    runs = {name: load(path) for name, load in ENGINES[dtype].items()}
    return {name: lambda run=run: torch.from_numpy(run(arrays)) for name, run in runs.items()}
