"""ONNX and `torch.export` files. Each is run and compared with the model before it is written."""

import contextlib
import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fewstep.errors import FewstepError, missing_extra, option
from fewstep.files import write_whole

if TYPE_CHECKING:
    from fewstep.deploy.model import Model

Exported = tuple[bytes, Callable[[Tensor], Tensor | Sequence[Tensor]]]  # the file, and what it computes
MAX_ONNX_BYTES = 2**31 - 2**24  # of weights: protobuf's limit on a file, less room for the graph
_TARGETS = ("prediction", "low", "high")


def export(model: "Model", x: Tensor, path: Path, options: dict[str, Any]) -> None:
    """Write the format that the path's suffix names. `x` is three valid inputs, and `options` go to `outputs`."""
    if (write := {".onnx": _onnx, ".pt2": _pt2}.get(path.suffix.lower())) is None:
        raise FewstepError(
            f"The format of {path} is not known. End {option('out', 'path')} in .onnx, or in .pt2 for torch.export."
        )
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if write is _onnx and size > MAX_ONNX_BYTES:
        raise FewstepError(
            f"The model's weights take {size / 2**30:.1f} GiB, and one ONNX file holds under 2 GiB. End "
            f"{option('out', 'path')} in .pt2 to use torch.export."
        )
    reference = copy.deepcopy(model).cpu().eval()
    model = reference.exportable()
    model.exported = options
    with _quiet(), torch.no_grad():
        expected = model.outputs(x, **options)
        if not all(output.isfinite().all() for output in expected.values()):
            raise FewstepError(f"The model's outputs are NaN or infinite, so {path} was not written. Adapt again.")
        about = {name: json.dumps(value) for name, value in model.describe().items()}
        about |= {"interval": json.dumps(options["interval"])} if options.get("interval") else {}
        contents, run = write(model, x[:2], about, list(expected))
        for batch in (x, x[:1]):
            found = run(batch)
            wanted = reference.outputs(batch, **options)
            pairs = zip([found] if isinstance(found, Tensor) else found, wanted.items(), strict=True)
            if not all(_agree(got, own, model.offset if name in _TARGETS else 0.0) for got, (name, own) in pairs):
                raise FewstepError(
                    f"The exported model gives other results, so {path} was not written. Try the other format."
                )
    write_whole(path, contents)


def _agree(found: Tensor, expected: Tensor, offset: float) -> bool:
    """Compare to a thousandth of the outputs' size. Their `offset` is left out, or it would hide any difference."""
    expected = expected - offset
    rounding = 4 * torch.finfo(expected.dtype).eps * abs(offset)
    return torch.allclose(found - offset, expected, atol=1e-3 * expected.abs().max().item() + rounding)


def _pt2(model: "Model", x: Tensor, about: dict[str, str], outputs: list[str]) -> Exported:
    free = dict.fromkeys(range(len(model.format.free_dimensions)), torch.export.Dim.DYNAMIC)
    program, file = torch.export.export(model, (x,), dynamic_shapes=(free,)), io.BytesIO()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    program.example_inputs = None  # they would be stored as a pickle
    torch.export.save(program, file, extra_files=about)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _onnx(model: "Model", x: Tensor, about: dict[str, str], outputs: list[str]) -> Exported:
    with missing_extra("export", "Exporting to ONNX"):
        import onnxruntime
        import onnxscript  # noqa: F401 - torch imports it

    names: dict[str, Any] = {"input_names": ["input"], "output_names": outputs}
    free = dict(enumerate(model.format.free_dimensions))
    program = torch.onnx.export(model, (x,), dynamic_shapes=(free,), dynamo=True, verbose=False, **names)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of this machine
    program.model.metadata_props.update(about)
    contents = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    return contents, lambda batch: list(map(torch.from_numpy, session.run(None, {"input": batch.numpy()})))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporters' warnings about their own internals, and about libraries that are not used."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
