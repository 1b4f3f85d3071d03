"""ONNX and `torch.export` files. Each is run and compared with the model before it is written."""

import contextlib
import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewstep.errors import FewstepError, missing_extra
from fewstep.files import write_whole

Exported = tuple[bytes, Callable[[Tensor], Tensor]]  # the file, and what it computes
_FREE_BATCH = ({0: torch.export.Dim.DYNAMIC},)


def export(model: nn.Module, shape: tuple[int, ...], output: str, about: Mapping[str, Any], path: Path) -> None:
    """`shape` is one example's. Each value of `about` is attached as JSON."""
    if (write := {".onnx": _onnx, ".pt2": _pt2}.get(path.suffix.lower())) is None:
        raise FewstepError(f"The format of {path} is not known. End --out in .onnx, or in .pt2 for torch.export.")
    model, x = copy.deepcopy(model).cpu().eval(), torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    with _quiet(), torch.no_grad():
        contents, run = write(model, x[:2], {name: json.dumps(value) for name, value in about.items()}, output)
        for batch in (x, x[:1]):
            expected = model(batch)
            if not torch.allclose(run(batch), expected, atol=1e-3 * expected.abs().max().item()):
                raise FewstepError(
                    f"The exported model gives other results, so {path} was not written. Try the other format."
                )
    write_whole(path, contents)


def _pt2(model: nn.Module, x: Tensor, about: dict[str, str], output: str) -> Exported:
    program, file = torch.export.export(model, (x,), dynamic_shapes=_FREE_BATCH), io.BytesIO()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    program.example_inputs = None  # they would be stored as a pickle
    torch.export.save(program, file, extra_files=about)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _onnx(model: nn.Module, x: Tensor, about: dict[str, str], output: str) -> Exported:
    with missing_extra("export", "Exporting to ONNX"):
        import onnxruntime
        import onnxscript  # noqa: F401 - torch imports it

    names: dict[str, Any] = {"input_names": ["input"], "output_names": [output]}
    program = torch.onnx.export(model, (x,), dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False, **names)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of this machine
    program.model.metadata_props.update(about)
    contents = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    return contents, lambda batch: torch.from_numpy(session.run(None, {"input": batch.numpy()})[0])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own insides, and of libraries that are not used."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
