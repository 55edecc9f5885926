"""From a detector to an ONNX model of standard operators. See docs/deployment.md."""

import dataclasses

import numpy as np
import onnx
import torch
from onnxscript import optimizer

from ...checkpoint.spec import ModelSpec
from ...inference.engines import INPUT, OUTPUTS
from ...inference.onnx_file import metadata_of
from ...utils.errors import UserError, first_line
from ...utils.frames import call_with_room
from ...utils.outputs import sealed
from .cleaning import cleaned
from .graph import TensorDetector
from .nodes import quiet
from .ops import OPSET, translations
from .portable import make_portable

LIMITS = "score_threshold", "min_score"
_AXES = {0: "batch", 1: "height", 2: "width"}
_TRACED_SHAPE = (2, 300, 420, 3)  # no axis of any level has length 1, which tracing would take for a constant


def to_onnx(detector: TensorDetector, spec: ModelSpec) -> onnx.ModelProto:
    model, fixed = cleaned(call_with_room(lambda: _traced(detector))), detector.fixed_size
    del model.graph.input[1:]
    for name in LIMITS:
        model.graph.initializer.add(name=name)
    set_limits(model, detector.early_threshold, detector.min_score)
    if fixed and detector.heads is None:
        make_portable(model)
    info = dataclasses.replace(spec.info, has_masks=False)
    if fixed:
        tile = info.tile and max(32, round(info.tile * min(fixed) / info.size))  # objects keep their trained size
        info = dataclasses.replace(info, size=min(fixed), max_size=max(fixed), tile=tile)
    onnx.helper.set_model_props(model, metadata_of(info, detector.min_score, detector.padding))
    return model


def _traced(detector: TensorDetector) -> onnx.ModelProto:
    fixed = detector.fixed_size
    images = torch.zeros((1, *fixed, 3) if fixed else _TRACED_SHAPE, dtype=torch.uint8)
    try:
        with quiet(), torch.no_grad():
            program = torch.onnx.export(
                detector,
                (images, torch.tensor(0.05), torch.tensor(0.3)),
                input_names=[INPUT, *LIMITS],
                output_names=OUTPUTS,
                dynamic_shapes=None if fixed else (_AXES, None, None),
                opset_version=OPSET,
                custom_translation_table=translations(unroll_nms=bool(fixed) and detector.heads is None),
                dynamo=True,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            # Not the whole optimizer: onnxscript 0.5's mixes up the batch norms of convolutions that share an input.
            optimizer.fold_constants(program.model)
            optimizer.remove_unused_nodes(program.model)
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise UserError(f"A part of this model has no form in ONNX: {reason}") from error
    model = program.model_proto
    del model.graph.value_info[:]  # the tracer's formulas for shapes, which a runtime would take for names
    return model


def file_content(model: onnx.ModelProto) -> bytes:
    """The model, with the seal as its ``doc_string``. A protobuf message may be continued by another."""
    length = len(sealed(b""))
    field_header = onnx.ModelProto(doc_string=" " * length).SerializeToString()[:-length]
    return sealed(model.SerializeToString() + field_header)


def set_limits(model: onnx.ModelProto, threshold: float, min_score: float) -> None:
    """Store the two limits of ``TensorDetector`` in the model."""
    for name, value in zip(LIMITS, (threshold, min_score), strict=True):
        (stored,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
        stored.CopyFrom(onnx.numpy_helper.from_array(np.array(value, np.float32), name))
