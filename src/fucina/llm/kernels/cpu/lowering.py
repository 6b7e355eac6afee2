"""From fused operations to CPU launches."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fucina.device import Buffer, Contract, Device, Kernel, Launch
from fucina.device.buffer import Array, ceil_div, round_up
from fucina.device.cpu import CpuDevice
from fucina.device.kernel import Constant
from fucina.llm.formats import Format
from fucina.llm.kernels import operations as ops
from fucina.llm.kernels import terms
from fucina.llm.kernels.backend import Backend, Workspace
from fucina.llm.kernels.cpu import contracts, layout

SPLIT_TOKENS = 4
"""Up to this many tokens, attention is also divided among threads along the sequence."""

_NORMS = {"rms": 1, "layer": 2}


@dataclass(frozen=True)
class _Blocks:
    """The blocks of slots that routing made, one expert in each."""

    blocks: Buffer
    count: Buffer


class CpuBackend(Backend):
    layout = "cpu-panels-1"
    buckets = (4, 64, 512)
    transposed_keys = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        assert isinstance(device, CpuDevice)
        self._threads = device.threads
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def packed_bytes(self, weight_format: Format, rows: int, columns: int) -> int:
        return layout.packed_bytes(weight_format, rows, columns)

    def pack(self, weight_format: Format, blocks: Array) -> Array:
        return layout.pack(weight_format, blocks)

    def lower(self, operation: ops.Operation, workspace: Workspace) -> list[Launch]:
        match operation:
            case ops.Lookup():
                return [self._lookup(operation)]
            case ops.Turns():
                return [self._turns(operation)]
            case ops.Product():
                return [self._product(operation, workspace)]
            case ops.Blend():
                return [self._blend(operation)]
            case ops.DeltaRule():
                return [self._delta_rule(operation, workspace)]
            case ops.ProjectQkv():
                return [self._project_qkv(operation, workspace)]
            case ops.Attend():
                return [self._attend(operation, workspace)]
            case ops.MixExperts():
                return self._mix_experts(operation, workspace)
            case ops.Sample():
                return [self._sample(operation, workspace)]
            case ops.Randomise(pattern, free, seed, out):
                kernel = self._kernel(contracts.RANDOMISE)
                return [kernel.bind(pattern=pattern, free=free, seed=seed, out=out)]

    @property
    def _token_block(self) -> int:
        """Tokens that share one pass over a panel. Their inputs should fit the L2 cache."""
        return int(self.choices["product_tile"])

    @property
    def _segment(self) -> int:
        """Positions in one piece of a softmax. Results depend on it, in their last bits."""
        return int(self.choices["attention_tile"])

    def _kernel(self, contract: Contract, **constants: Constant) -> Kernel:
        key = (contract, *constants.items())
        if key not in self._kernels:
            source = Path(__file__).with_name(f"{contract.name}.c")
            self._kernels[key] = Kernel(contract, source, {"MAX_LANES": 16, **constants})
        return self._kernels[key]

    def _lookup(self, op: ops.Lookup) -> Launch:
        places = op.position_table or op.table
        kernel = self._kernel(
            contracts.LOOKUP,
            COLUMNS=op.table.columns,
            SCALE=float(op.scale),
            TABLE_LAYOUT=layout.layout_literal(op.table.format),
            TABLE_BYTES=_packed_size(op.table),
            POSITIONS=op.position_table is not None,
            POSITION_LAYOUT=layout.layout_literal(places.format),
            POSITION_TABLE_BYTES=_packed_size(places),
        )
        return kernel.bind(
            count=op.batch.count,
            tokens=op.batch.tokens,
            positions=op.batch.positions,
            table=op.table.data,
            position_table=places.data if op.position_table else None,
            out=op.out,
        )

    def _turns(self, op: ops.Turns) -> Launch:
        return self._kernel(contracts.TURNS).bind(
            count=op.batch.count,
            positions=op.batch.positions,
            frequencies=op.frequencies,
            magnitude=op.magnitude,
            out=op.out,
        )

    def _blend(self, op: ops.Blend) -> Launch:
        width = op.x.shape[1]
        kernel = self._kernel(
            contracts.BLEND,
            WIDTH=width,
            RUN=op.norm.weight.shape[0] if op.norm else width,
            NORMED=op.norm is not None,
            GATE_WIDTH=op.gate.shape[1] if op.gate else 0,
            ADDED=op.residual is not None,
            FACTORED=op.factor is not None,
        )
        return kernel.bind(**terms.blend_arguments(op))

    def _delta_rule(self, op: ops.DeltaRule, workspace: Workspace) -> Launch:
        sizes, arguments = terms.delta_rule_terms(op, workspace(op.x.shape, np.float32))
        return self._kernel(contracts.DELTA_RULE, **sizes).bind(
            **arguments, **terms.delta_gate_arguments(op), filters=op.filters, out=op.out
        )

    def _product(
        self, op: ops.Product, workspace: Workspace, routed: _Blocks | None = None
    ) -> Launch:
        gate = op.gate or op.affine
        matrices = {"WEIGHTS": op.affine.weights, "GATE": gate.weights}
        constants, buffers = _inputs(matrices, op.norm, op.out.shape[0], workspace)
        constants["TOKEN_BLOCK"] = self._token_block
        kernel = self._kernel(
            contracts.PRODUCT[bool(constants["ROUNDED_INPUT"])],
            **constants,
            ROWS=op.affine.weights.rows,
            WEIGHTS_BYTES=_packed_size(op.affine.weights),
            GATE_WEIGHTS_BYTES=_packed_size(gate.weights),
            BIASED=op.affine.bias is not None,
            GATED=op.gate is not None,
            GATE_BIASED=op.gate is not None and gate.bias is not None,
            ACTIVATION=(op.activation or "no_activation").upper(),
            SCALE=float(op.scale),
            CAP=float(op.cap),
            ACCUMULATE=op.accumulate,
            GATHER=op.rows is not None,
            EXPERTS=op.affine.weights.experts,
        )
        return kernel.bind(
            **buffers,
            count=op.count,
            x=op.x,
            rows=op.rows,
            blocks=routed.blocks if routed else None,
            block_count=routed.count if routed else None,
            weights=op.affine.weights.data,
            bias=op.affine.bias,
            gate_weights=gate.weights.data if op.gate else None,
            gate_bias=gate.bias if op.gate else None,
            out=op.out,
        )

    def _project_qkv(self, op: ops.ProjectQkv, workspace: Workspace) -> Launch:
        parts = {"QUERY": op.query, "KEY": op.key, "VALUE": op.value}
        matrices = {name: (part or op.query).weights for name, part in parts.items()}
        constants, buffers = _inputs(matrices, op.norm, op.x.shape[0], workspace)
        constants["TOKEN_BLOCK"] = self._token_block
        for name, part in parts.items():
            constants[f"{name}_BYTES"] = _packed_size(matrices[name])
            constants[f"{name}_BIASED"] = part is not None and part.bias is not None
            if part:
                buffers |= {name.lower(): part.weights.data, f"{name.lower()}_bias": part.bias}
        if op.head_norms:
            buffers |= {"query_norm": op.head_norms[0].weight, "key_norm": op.head_norms[1].weight}
        kernel = self._kernel(
            contracts.PROJECT_QKV[bool(constants["ROUNDED_INPUT"])],
            **constants,
            **_head_constants(op.kv),
            STORED=op.key is not None,
            NORMED_VALUES=op.normed_values,
            ROTARY=op.turns is not None,
            HEAD_NORMS=op.head_norms is not None,
            HEAD_EPSILON=float(op.head_norms[0].epsilon) if op.head_norms else 0.0,
        )
        return kernel.bind(
            **buffers,
            **terms.paging_arguments(op.batch, op.kv),
            x=op.x,
            turns=op.turns,
            queries=op.queries,
        )

    def _attend(self, op: ops.Attend, workspace: Workspace) -> Launch:
        kernel = self._kernel(
            contracts.ATTEND,
            **_head_constants(op.kv),
            SEGMENT=self._segment,
            SCALE=float(op.scale),
            WINDOW=op.window,
            SINKS=op.sinks is not None,
        )
        segments = ceil_div(op.batch.page_table.shape[1] * ops.PAGE, self._segment)
        shape = (SPLIT_TOKENS, op.kv.heads.query, segments, op.kv.heads.size + 2)
        partials = workspace(shape, np.float32)
        return kernel.bind(
            **terms.paging_arguments(op.batch, op.kv),
            queries=op.queries,
            sinks=op.sinks,
            partials=partials,
            out=op.out,
        )

    def _mix_experts(self, op: ops.MixExperts, workspace: Workspace) -> list[Launch]:
        capacity, width = op.x.shape
        experts, slots = op.router.rows, capacity * op.used
        scores = workspace((capacity, experts), np.float32)
        hidden = workspace((slots, op.up.rows), np.float32)
        outputs = workspace((slots, width), np.float32)
        token_of_slot, slot_count = workspace((slots,), np.int32), workspace((1,), np.int32)
        blocks = workspace((experts + slots // self._token_block,), contracts.TOKEN_BLOCK)
        routed = _Blocks(blocks, workspace((1,), np.int32))
        choices = {
            "count": op.count,
            "shares": workspace((capacity, op.used), np.float32),
            "slot_of_choice": workspace((capacity, op.used), np.int32),
        }

        _, gate, up, down = op.affines
        route = self._kernel(
            contracts.ROUTE,
            EXPERTS=experts,
            USED=op.used,
            TOKEN_BLOCK=self._token_block,
            SCALED=op.expert_scales is not None,
        )
        widen = ops.Product(
            slot_count, op.x, up, hidden, op.norm, gate, op.activation, rows=token_of_slot
        )
        narrow = ops.Product(slot_count, hidden, down, outputs)
        quantised = any(weights.format.quantised for weights in (op.gate, op.up, op.down))
        combine = self._kernel(
            contracts.COMBINE[quantised],
            USED=op.used,
            WIDTH=width,
            SCALE=float(op.scale),
            ACCUMULATE=op.out is None,
        )
        return [
            self._product(op.routing(scores), workspace),
            route.bind(
                **choices,
                scores=scores,
                expert_scales=op.expert_scales,
                token_of_slot=token_of_slot,
                slot_count=slot_count,
                blocks=routed.blocks,
                block_count=routed.count,
            ),
            self._product(widen, workspace, routed),
            self._product(narrow, workspace, routed),
            combine.bind(**choices, outputs=outputs, out=op.out or op.x),
        ]

    def _sample(self, op: ops.Sample, workspace: Workspace) -> Launch:
        vocabulary = op.logits.shape[1]
        return self._kernel(contracts.SAMPLE, VOCABULARY=vocabulary).bind(
            **terms.sample_arguments(op),
            workspace=workspace((self._threads, 3, round_up(vocabulary, 64)), np.float32),
        )


def _packed_size(weights: ops.Weights) -> int:
    one = layout.packed_bytes(weights.format, weights.rows, weights.columns)
    return max(weights.experts, 1) * one


def _inputs(
    matrices: Mapping[str, ops.Weights],
    norm: ops.Normalisation | None,
    capacity: int,
    workspace: Workspace,
) -> terms.Terms:
    """Return the constants and buffers of `inputs.h`, for matrices that share their input."""
    formats = list(dict.fromkeys(weights.format for weights in matrices.values()))
    columns = next(iter(matrices.values())).columns
    as_floats = not all(each.quantised for each in formats)
    rounded = any(each.quantised for each in formats)
    sizes = layout.input_constants(formats, columns)
    constants: terms.Constants = {
        "COLUMNS": columns,
        "NORM": _NORMS[norm.kind] if norm else 0,
        "EPSILON": float(norm.epsilon) if norm else 0.0,
        "FLOAT_INPUT": as_floats,
        "ROUNDED_INPUT": rounded,
        **sizes,
        "LAYOUTS": len(formats),
        **{f"LAYOUT_{i}": layout.layout_literal(each) for i, each in enumerate(formats)},
        **{f"{name}_LAYOUT": formats.index(weights.format) for name, weights in matrices.items()},
    }
    buffers: terms.Arguments = {
        "norm_weight": norm.weight if norm else None,
        "norm_bias": norm.bias if norm else None,
        "values": workspace((capacity, columns), np.float32) if as_floats else None,
        "slices": workspace((capacity, sizes["INPUT_BYTES"]), np.uint8) if rounded else None,
    }
    return constants, buffers


def _head_constants(kv: ops.KvLayer) -> terms.Constants:
    heads = kv.heads
    sizes = {"HEADS": heads.query, "KV_HEADS": heads.kv, "SIZE": heads.size, "PAGE": ops.PAGE}
    length = ops.head_page_length(heads.size, kv.pool.dtype)
    sizes["MAX_LANES"] = 8 if heads.size % 16 else 16
    return {**sizes, "KV": kv.pool.dtype, "QUANTISED_KV": kv.quantised, "HEAD_PAGE": length}
