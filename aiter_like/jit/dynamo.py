"""Adds to Dynamo's graph what later stages must know about the views that our ops write.

Imported only while Dynamo traces.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.comptime import comptime as comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import StorageOverlap, TracingContext
from torch.fx import GraphModule, Node

from aiter_like.jit.gradients import trace_writes
from aiter_like.jit.views import note_view


def request_finish(_: object) -> None:
    output = InstructionTranslator.current_tx().output
    if _finish not in output.register_finalizer_fns:
        output.add_graph_finalizer(_finish)


def _finish(root: GraphModule) -> None:
    storages: set[int | None] = set()
    for module in reversed([m for m in root.modules() if isinstance(m, GraphModule)]):
        records: list[Any] = module.graph.find_nodes(op="call_function", target=trace_writes)
        written = [node for record in records for node in record.args[1]]
        storages.update(map(_storage, written))
        _note_views(written)
        if module is root:
            _pin_merged_inputs(root, storages - {None})
        module.recompile()


def _storage(node: object) -> int | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return value.untyped_storage()._cdata if is_dense else None  # type: ignore[union-attr]


def _note_views(written: list[Any]) -> None:
    """Names each view's parent. torch forgets it across a change of dtype, and in inference mode
    under the settings of some engines, and would then copy the whole cache."""
    noted = set()
    for view in written:
        while view not in noted and view.args and _storage(view) is not None:
            parent = view.args[0]
            if view.target is operator.getitem and _storage(parent) is None and parent.args:
                parent = parent.args[0]  # the view is one of several, as from `unbind`
            if _storage(parent) != _storage(view):
                break
            with view.graph.inserting_after(view):
                view.graph.call_function(note_view, (view, parent)).meta["example_value"] = None
            noted.add(view)
            view = parent


def _pin_merged_inputs(root: GraphModule, written: set[int | None]) -> None:
    """torch merges interleaved inputs, such as a layer's K and V, into their base, and keeps the
    offsets of the first call. These guards make it compile again for another layer's."""
    groups = defaultdict(list)
    for node in root.graph.find_nodes(op="placeholder"):
        if _storage(node) in written:
            groups[_storage(node)].append(node)
    for nodes in groups.values():
        values = [node.meta["example_value"] for node in nodes]
        numbers = [n for value in values for n in (*value.shape, *value.stride())]
        offsets = [value.storage_offset() for value in values]
        is_symbolic = not all(isinstance(n, int) for n in numbers + offsets)
        with values[0].fake_mode.shape_env.suppress_guards():
            merged = sorted(compute_overlapping_tensors(values, symbolic=is_symbolic))
        if not merged:
            continue
        sources = [nodes[i].meta["grapharg"].source for i in merged]
        TracingContext.get().guards_context.aotautograd_guards.append(StorageOverlap(sources, []))
        for i, source in zip(merged, sources, strict=True):
            if isinstance(offsets[i], int):
                offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
                install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
        # torch's cache on disk knows a graph by its text, and not by its inputs' offsets.
        with root.graph.inserting_before(root.graph.output_node()):
            label = f"inputs at {[offsets[i] for i in merged]}"
            root.graph.call_function(trace_writes, (label, [], [])).meta["example_value"] = None
