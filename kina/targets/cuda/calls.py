"""Lowers a planned function that uses the device to calls into `targets/cuda/support/device.c`.

Its host steps are lowered as ever. The device's arena and constants have the two slots after the
host's arena.
"""

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Operation, SSAValue

from kina.codegen.bodies import CompiledBody
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import View
from kina.targets.cpu.calls import Body, Symbols, element_address, load, lower_to_calls
from kina.targets.cuda.outline import KERNEL_PREFIX, kernels_of
from kina.transforms.plan.arena import DEVICE_ARENA_ATTRIBUTE

CONSTANTS_ATTRIBUTE = "kina.constants"
"""On the `gpu.module`: the bytes of all the device's constants, in hexadecimal."""

_ALIGNMENT = 8
_COPIES: dict[tuple[Attribute, Attribute], str] = {
    (plan.HOST, plan.DEVICE): "kina_device_upload",
    (plan.DEVICE, plan.HOST): "kina_device_download",
    (plan.DEVICE, plan.DEVICE): "kina_device_copy",
}


class _Constants:
    def __init__(self) -> None:
        self.contents = bytearray()
        self._offsets: dict[str, int] = {}

    def offset_of(self, constant: plan.ConstantOp) -> int:
        if (text := constant.contents.data) not in self._offsets:
            self._offsets[text] = len(self.contents)
            self.contents += bytes.fromhex(text)
            self.contents += bytes(-len(self.contents) % _ALIGNMENT)
        return self._offsets[text]


def _on_device(buffer: SSAValue) -> bool:
    return plan.space_of(buffer) == plan.DEVICE


class _DeviceBody(Body):
    def __init__(
        self, function: func.FuncOp, symbols: Symbols, profile: bool, constants: _Constants
    ):
        super().__init__(function, symbols, profile)
        self._constants = constants
        self._fixed_slots = self._slot_count = self._arena + 3

    def lower(self, symbol: str) -> CompiledBody:
        size = self._function.attributes.get(DEVICE_ARENA_ATTRIBUTE)
        arena_bytes = size.value.data if isinstance(size, IntegerAttr) else 0
        return super().lower(symbol)._replace(device_arena_bytes=arena_bytes)

    def _lower(self, op: Operation, e: Builder) -> None:
        self._next_slot = self._fixed_slots
        match op:
            case plan.ConstantOp() if _on_device(op.buffer):
                pass
            case plan.LoadOp() if _on_device(op.operands[0]):
                self._read_back(e, op)
            case plan.CopyOp() if any(_on_device(view.buffer) for view in op.views):
                source, target = op.views
                size = target.size * plan.itemsize(target.buffer)
                name = _COPIES[plan.space_of(source.buffer), plan.space_of(target.buffer)]
                self._step(e, name, [size, *self._place(e, source), *self._place(e, target)])
            case plan.LaunchOp():
                number = int(op.kernel.string_value().removeprefix(KERNEL_PREFIX))
                places = [each for view in op.views for each in self._place(e, view)]
                head = [number, op.tasks.data, op.tile.data, len(places) // 2]
                self._step(e, "kina_device_launch", head + places)
            case _:
                super()._lower(op, e)

    def _step(self, e: Builder, name: str, table: list[int]) -> None:
        self._run(e, name, self._symbols.table(e, table))
        if self._profile:  # or only the time to queue the work would be measured
            self._run(e, "kina_device_wait")

    def _read_back(self, e: Builder, op: plan.LoadOp) -> None:
        """Downloads the element into a slot, through another that points at that one."""
        (view,), landing = op.views, self._new_slot(e, self._array)
        address = element_address(e, self._array, landing)
        table = [plan.itemsize(view.buffer), *self._place(e, view), self._new_slot(e, address), 0]
        self._run(e, _COPIES[plan.DEVICE, plan.HOST], self._symbols.table(e, table))
        op.element.replace_all_uses_with(load(e, address, op.element.type))

    def _slot(self, buffer: SSAValue) -> int:
        if _on_device(buffer) and isinstance(buffer.owner, plan.AllocOp | plan.ConstantOp):
            return self._arena + (1 if isinstance(buffer.owner, plan.AllocOp) else 2)
        return super()._slot(buffer)

    def _offset(self, view: View) -> int:
        owner, offset = view.buffer.owner, super()._offset(view)
        if isinstance(owner, plan.ConstantOp) and _on_device(view.buffer):
            return self._constants.offset_of(owner) + offset
        return offset


def lower_to_device_calls(module: ModuleOp, profile: bool) -> list[CompiledBody]:
    """A function that never touches the device stays one that runs without it."""
    constants = _Constants()

    def body(function: func.FuncOp, symbols: Symbols, profile: bool) -> Body:
        results = (
            op.results[0]
            for op in function.walk()
            if isinstance(op, plan.AllocOp | plan.ConstantOp)
        )
        if any(map(_on_device, (*function.args, *results))):
            return _DeviceBody(function, symbols, profile, constants)
        return Body(function, symbols, profile)

    bodies = lower_to_calls(module, profile, body)
    kernels_of(module).attributes[CONSTANTS_ATTRIBUTE] = StringAttr(constants.contents.hex())
    return bodies
