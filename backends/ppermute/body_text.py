"""The lines for one body: each statement of its form, printed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import assert_never

from schedc.backends.ppermute.scope import Scope
from schedc.backends.ppermute.tabled import TabledText
from schedc.backends.ppermute.travelling import TravellingText
from schedc.backends.pysource.function_text import literal
from schedc.backends.pysource.lines import call, comment, indented
from schedc.codecs import arithmetic
from schedc.ir import dtypes, ops
from schedc.ir.device import permutes
from schedc.ir.device.permutes import form


def expression(scope: Scope, op: ops.Op) -> str:
    module = scope.module
    dtype, size = module.types[op.name]
    args = [scope.value(arg) for arg in op.args]
    x, (given, length) = (args[0], module.types[op.args[0]]) if args else ("", ("", 0))
    match op:
        case ops.Input():
            return f"x[{op.index}].ravel()" if module.listed else "x.ravel()"
        case ops.State(kind="residual"):
            return f"{scope.residual(op.index)}.ravel()"
        case ops.State():
            return f'state.memory["{op.kind}{op.index}"]'
        case _ if size == 0:
            return call("jnp.zeros_like", x, literal(dtype), shape="(0,)")
        case ops.Cast():
            if op.saturate:
                largest = dtypes.LARGEST_FLOAT16
                x = f"jnp.where(jnp.isinf({x}), {x}, {x}.clip({-largest}, {largest}))"
            real = given in dtypes.COMPLEX and dtype not in (*dtypes.COMPLEX, "bool")
            cast = call(f"{x}.real.astype" if real else f"{x}.astype", literal(dtype))
            narrows = dtype in ("bfloat16", "float16") and module.body.users[op.name]
            return call("lax.optimization_barrier", cast) if narrows else cast
        case ops.Scale():
            over = f" * {float(op.over)}" if op.over > 1 else ""
            times = f" / {op.times}" if op.times > 1 else ""
            return call("divided", x, scope.group_size(op.axes) + over + times)
        case ops.Pad(rows=1):
            return f"jnp.pad({x}, (0, {size - length}))"
        case ops.Pad():
            rows, spare = (op.rows, length // op.rows), (size - length) // op.rows
            return f"jnp.pad({x}.reshape{rows}, ((0, 0), (0, {spare}))).ravel()"
        case ops.Slice(rows=1):
            return f"{x}[{op.start}:{op.stop}]"
        case ops.Slice():
            return f"{x}.reshape({op.rows}, -1)[:, {op.start}:{op.stop}].ravel()"
        case ops.Concat(rows=1):
            return f"jnp.concatenate([{', '.join(args)}])"
        case ops.Concat():
            return call("join_rows", op.rows, *args)
        case ops.Transpose():
            return f"{x}.reshape{(*op.shape, -1)}.transpose{(*op.order, len(op.order))}.ravel()"
        case ops.Fold():
            return _fold(scope, op)
        case ops.Add():
            return call(scope.combiner(op), *args)
        case ops.Embed():
            return call("embed", scope.group(op.axes), x, tile=scope.tile(size, length))
        case ops.Compress():
            return f"{scope.coder(op, op.codec, op.length, given)}.encode({x})"
        case ops.Decompress():
            return f"{scope.coder(op, op.codec, op.length, dtype)}.decode({x})"
        case ops.Error():
            return _error(scope, module.body[op.args[0]])
        case ops.Apply():
            kernel = scope.top.kernels.function(getattr(arithmetic, op.function))
            return call(kernel, "jnp", *args, *map(literal, arithmetic.settings(op).values()))
        case ops.Expand():
            return call(scope.top.kernels.function(arithmetic.expand), "jnp", *args[1:], op.rank)
    if op.name in scope.called:
        return call(scope.called[op.name], "chip", x)
    return _native(scope, op, x)


def _fold(scope: Scope, op: ops.Fold) -> str:
    rows, read = scope.module.body[op.args[0]], ""
    if rows.name in scope.folds:
        assert isinstance(rows, ops.Decompress)
        read = scope.coder(rows, rows.codec, rows.length, rows.dtype) + ".decode"
    operand = scope.value(rows.args[0] if read else rows.name)
    return call("fold", operand, op.rows, scope.combiner(op), read=read)


def _error(scope: Scope, lossy: ops.Op) -> str:
    operand, result = scope.value(lossy.args[0]), scope.value(lossy.name)
    match lossy:
        case ops.Compress():
            dtype = scope.module.types[lossy.args[0]].dtype
            coder = scope.coder(lossy, lossy.codec, lossy.length, dtype)
            return f"{operand} - {coder}.decode({result})"
        case ops.Expand():
            return f"{operand} - divided({result}, {scope.group_size(lossy.axes)})"
        case ops.ReduceScatter(program=str()):
            return f"lost{scope.numbers[lossy.name]}"
    return f"jnp.zeros_like({operand})"


def _native(scope: Scope, op: ops.Collective, x: str) -> str:
    """A collective without a program: XLA's own, or the nearest that XLA has."""
    sizes = scope.module.topology.group_sizes(op.axes)
    if sizes.max() == 1:
        return x
    group, combiner = scope.group(op.axes), scope.combiner(op)
    is_bool = scope.module.types[op.name].dtype == "bool"
    sums = isinstance(op, ops.Reducing) and op.op == "sum" and not is_bool
    scatter, *combine = ("sum_scatter",) if sums else ("reduce_scatter", combiner)
    match op:
        case ops.Broadcast() if sizes.min() < sizes.max():
            return f"from_member({group}, {x})({op.root})"
        case ops.AllReduce() if sizes.min() < sizes.max():
            return call("uneven_all_reduce", group, x, combiner)
        case ops.Broadcast():
            return call("broadcast", group, x, op.root)
        case ops.AllReduce():
            return call("all_reduce", group, x, scatter, *combine)
        case ops.ReduceScatter():
            return call(scatter, group, x, *combine)
        case ops.AllGather() | ops.AllToAll():
            return call(op.opcode, group, x)
    assert_never(op)


def statements(scope: Scope) -> list[str]:
    """Lines that leave each of the body's results in the variable `scope.value(result)`."""
    body = permutes.lower(scope.module)
    writer = _Writer(scope, body.runs)
    lines = [line for statement in body.statements for line in writer.lines(statement)]
    declared = [f"{name} = {text}" for text, name in scope.declarations.items()]
    return [*declared, "", *lines] if declared else lines


class _Writer:
    def __init__(self, scope: Scope, runs: tuple[form.Run, ...]) -> None:
        self.scope = scope
        self.allocated: set[str] = set()
        self.texts: dict[str, TabledText | TravellingText] = {
            run.op.name: TabledText(scope, run)
            if isinstance(run, form.Tabled)
            else TravellingText(scope, run)
            for run in runs
        }

    def lines(self, statement: form.Statement) -> Iterator[str]:
        scope = self.scope
        match statement:
            case form.Compute(op):
                yield f"{scope.value(op.name)} = {expression(scope, op)}"
            case form.Joined(op):
                if not all(self.texts[arg].tile for arg in op.args):
                    # XLA would push the caller's reshape up through these writes, one in each of
                    # its passes, and log an error after fifty.
                    value = scope.value(op.name)
                    yield f"{value} = lax.optimization_barrier({value})"
            case form.Begin(run):
                yield from self.begin(run)
            case form.End(run):
                yield from self.texts[run.op.name].end()
            case form.Span():
                yield from ["", *comment(_title(statement))]
                for run, done in statement.runs:
                    if done == 0:
                        yield from self.begin(run)
                yield from self.span(statement)
            case _:
                assert_never(statement)

    def begin(self, run: form.Run) -> Iterator[str]:
        scope, text = self.scope, self.texts[run.op.name]
        if isinstance(text, TravellingText) and text.gathers and text.array not in self.allocated:
            self.allocated.add(text.array)
            size = scope.module.types[text.view.whole].size
            yield f"{text.array} = {call('blank', size, like=scope.value(run.op.args[0]))}"
        op, operand = run.op, scope.value(run.op.args[0])
        sums = isinstance(op, ops.AllReduce) and op.op == "sum"
        if sums and scope.module.types[op.name].dtype in dtypes.FLOATS:
            # Several chips may work out the same sum, each with another term as its own.
            yield f"{operand} = unfused({operand})"
        yield from text.begin()

    def span(self, span: form.Span) -> Iterator[str]:
        count = span.stop - span.start
        texts = [(self.texts[run.op.name], done) for run, done in span.runs]
        if span.style == "written":
            for step in range(count):
                if count > 1:
                    yield from comment(f"Round {span.start + step + 1}")
                for text, done in texts:
                    yield from text.round(done + step)
            return
        tabled = [(text, done) for text, done in texts if isinstance(text, TabledText)]
        steps = [(text, f"step + {done}" if done else "step") for text, done in tabled]
        body = [line for text, step in steps for line in text.round(step)]
        if span.style == "unrolled":
            yield from [f"for step in range({count}):", *indented(body)]
            return
        name = f"rounds_{span.start + 1}_to_{span.stop}"
        carries = ", ".join(text.carry for text, _ in tabled)
        if len(tabled) == 1:
            header = [f"def {name}(step, {carries}):"]
        else:
            carries = f"[{carries}]"
            header = [f"def {name}(step, carries):", *indented([f"{carries} = carries"])]
        yield from ["", *header, *indented([*body, f"return {carries}"]), ""]
        yield f"{carries} = lax.fori_loop(0, {count}, {name}, {carries})"


def _title(span: form.Span) -> str:
    first, last = span.start + 1, span.stop
    rounds = f"Round {last}" if first == last else f"Rounds {first} to {last}"
    phases: dict[str, list[str]] = {}
    for op in (run.op for run, _ in span.runs):
        phases.setdefault(f"{op.opcode} along {', '.join(op.axes)}", []).append(f"%{op.name}")
    return f"{rounds}: " + "; ".join(f"{what} ({', '.join(ids)})" for what, ids in phases.items())
