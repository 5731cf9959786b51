"""The source text of kernels and codecs, for emitted modules that cannot import schedc."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import inspect
import keyword
import re
import sys
import textwrap
from collections.abc import Callable, Iterable
from functools import cached_property
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from schedc.backends.pysource.function_text import IMPORTED, FunctionText, imports_for, literal
from schedc.backends.pysource.lines import block, call
from schedc.ir.codec import Codec
from schedc.support.errors import SchedcError

_LIBRARIES = {"numpy", "ml_dtypes", "scipy", "jax", *sys.stdlib_module_names}
_RULE = (
    "emitted code imports nothing of yours, so a codec may use only its own fields and methods, "
    "plain functions, numbers, text, numpy arrays, the standard library, numpy, ml_dtypes and scipy"
)
_OF_THE_INSTANCE = property, cached_property, MemberDescriptorType
_CONSTRUCTOR = "def __init__(self, **fields):\n    vars(self).update(fields)"


class KernelSource:
    """Collects what an emitted module calls. Each request returns the name to call it by.

    `reserved` are the module's own top-level names, which no copy will take.

    >>> from schedc.codecs import arithmetic
    >>> source = KernelSource()
    >>> source.function(arithmetic.momentum)
    'momentum'
    >>> print(source.text())
    def momentum(xp: Any, g: Any, u: Any, decay: float) -> Any:
        return decay * u + g
    """

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*reserved, *IMPORTED, *keyword.kwlist, *dir(builtins)}
        self._names: dict[Any, str] = {np: "np"}
        self._constants: list[str] = []
        self._functions: list[str] = []
        self._members: dict[type, dict[str, str]] = {}
        self._instances: list[str] = []
        self._tables: dict[str, str] = {}
        self._attributes: dict[Any, list[str]] = {}
        """For each copied function, the attributes that it and its callees read."""

    def function(self, function: Callable[..., Any]) -> str:
        """Copy a plain function, and those that it calls."""
        if function not in self._names:
            name = self._names[function] = self.fresh(function.__name__)
            self._functions.append(self._copy(function, name, ()))
        return self._names[function]

    def codec(self, codec: Codec) -> str:
        """Copy a codec. The name is that of an object with its `encode` and `decode`."""
        if codec not in self._names:
            try:
                values = self._copy_class(codec)
            except SchedcError as error:
                raise SchedcError(f"cannot emit the codec {codec}: {error}") from error
            name = self._names[codec] = self.fresh(codec.name.upper())
            self._instances.append(block([f"{name} = {call(self._class(type(codec)), **values)}"]))
            if not type(codec).__module__.startswith("schedc."):
                self._try_copy(codec, name)
        return self._names[codec]

    def table(self, wish: str, expression: str) -> str:
        """The name of a constant with this value. `tables` defines it."""
        if expression not in self._tables:
            self._tables[expression] = self.fresh(wish.upper())
        return self._tables[expression]

    def tables(self) -> list[str]:
        return [block([f"{name} = {expression}"]) for expression, name in self._tables.items()]

    def text(self) -> str:
        """Top-level definitions of the functions and codecs, with no final newline."""
        classes = sorted(self._members, key=lambda cls: len(cls.__mro__))
        blocks = [
            "\n".join(self._constants),
            *self._functions,
            *map(self._class_text, classes),
            "\n".join(self._instances),
        ]
        return "\n\n\n".join(filter(None, blocks))

    def loaded(self, name: str) -> Any:
        """The copy that has this name."""
        text, namespace = self.text(), dict[str, Any]()
        exec(compile(f"{imports_for(text)}\n{text}", name, "exec", dont_inherit=True), namespace)
        return namespace[name]

    def _try_copy(self, codec: Codec, name: str) -> None:
        """Source can mislead, as when its file was edited after it was imported."""
        length = codec.alignment * 48 if codec.alignment <= 1024 else 4096
        rng = np.random.default_rng(0)
        x = (rng.standard_normal((4, length)) * [[1], [1], [1e-2], [1e2]]).astype("float32")
        noise = rng.random(x.shape, "float32") if codec.stochastic else None

        def outcome(coder: Any) -> bytes | str:
            try:
                with np.errstate(all="ignore"):
                    payload = np.array(coder.encode(np, x.copy(), noise), order="C")
                    return payload.tobytes() + np.array(coder.decode(np, payload, length)).tobytes()
            except Exception as error:
                return f" (it raises {type(error).__name__}: {error})"

        original, copy = outcome(codec), outcome(self.loaded(name))
        if isinstance(original, bytes) and copy != original:
            raise SchedcError(
                f"cannot emit the codec {codec}: a copy of its source computes something else"
                f"{copy if isinstance(copy, str) else ''}; import it again if its file has "
                "changed, and let it depend only on its arguments and on constants"
            )

    def _copy_class(self, codec: Codec) -> dict[str, str]:
        """Copy the members that the two kernels reach, and return the values of the instance."""
        lineage = type(codec).__mro__[:-1]
        self._class(type(codec))
        self._members[type(codec)].setdefault("__init__", _CONSTRUCTOR)
        wanted = ["encode", "decode", *(field.name for field in dataclasses.fields(codec))]
        values = {}
        for attribute in wanted:  # The list grows as methods are read.
            name = attribute.removeprefix("super.")
            owners = [cls for cls in lineage if name in vars(cls)]
            computed = owners and isinstance(vars(owners[0])[name], _OF_THE_INSTANCE)
            if name == attribute and (computed or name in vars(codec)):
                values[name] = self._constant(name, getattr(codec, name))
                continue
            overridden = [cls for cls in owners[1:] if cls not in Codec.__mro__]
            for owner in owners[:1] if name == attribute else owners[:1] + overridden:
                reads = self._copy_member(owner, name, lineage)
                wanted += [read for read in dict.fromkeys(reads) if read not in wanted]
        return values

    def _copy_member(self, owner: type, name: str, lineage: tuple[type, ...]) -> list[str]:
        self._class(owner)
        member, members = vars(owner)[name], self._members[owner]
        function: Any
        if isinstance(member, staticmethod | classmethod):
            decorator, function = f"@{type(member).__name__}\n", member.__func__
        elif isinstance(member, property):
            decorator, function = "@property\n", member.fget
        elif inspect.isfunction(member):
            decorator, function = "", member
        else:
            members[name] = f"{name} = {self._constant(name, member)}"
            return []
        members[name] = decorator + self._copy(function, name, lineage)
        return self._attributes[function]

    def _copy(self, function: Any, name: str, lineage: tuple[type, ...]) -> str:
        text = FunctionText(function)
        reads = self._attributes[function] = text.attributes()
        renamed = {}
        for outside, value in text.outside_names().items():
            if inspect.ismodule(value) and _is_library(value.__name__):
                renamed[outside] = self._imported(value)
            elif inspect.isfunction(value) and not _is_library(value.__module__):
                renamed[outside] = self.function(value)
                reads += self._attributes[value]
            elif any(value is cls for cls in lineage):
                renamed[outside] = self._class(value)
                reads += [f"super.{read}" for read in text.attributes(outside)]
            elif (constant := literal(value, self._of_library)) is not None:
                if (outside, constant) not in self._names:
                    fresh = self._names[outside, constant] = self.fresh(outside)
                    self._constants.append(f"{fresh} = {constant}")
                renamed[outside] = self._names[outside, constant]
            else:
                raise SchedcError(f"{function.__qualname__} uses {outside!r}, but {_RULE}")
        for old, new in renamed.items():
            # A variable of the function would hide that name, though not from its defaults.
            if new != old and new in text.names() and old not in text.defaults:
                renamed[old] = self.fresh(old)
                self._instances.append(f"{renamed[old]} = {new}")
        for node in ast.walk(text.tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = ast.unparse(node).split()[1]
                if not _is_library(module.rstrip(",")):
                    raise SchedcError(f"{function.__qualname__} imports {module}, but {_RULE}")
        return text.renamed(name, renamed)

    def _constant(self, name: str, value: Any) -> str:
        if (text := literal(value, self._of_library)) is None:
            raise SchedcError(f"its attribute {name!r} is a {type(value).__name__}, but {_RULE}")
        return text

    def _of_library(self, value: Any) -> str | None:
        """An expression for an array or a dtype, or for a library's own function or class."""
        if isinstance(value, np.ndarray | np.generic):
            items, dtype = literal(value.tolist()), self._of_library(value.dtype.type)
            form = "[()]" if isinstance(value, np.generic) else ""
            form = form if value.size else f".reshape({value.shape})"
            return items and dtype and f"{self._imported(np)}.array({items}, {dtype}){form}"
        if isinstance(value, np.dtype):
            return f"{self._imported(np)}.dtype({self._of_library(value.type)})"
        home, name = getattr(value, "__module__", "numpy"), getattr(value, "__name__", "")
        if _is_library(home) and getattr(sys.modules.get(home), name, NotImplemented) is value:
            return f"{self._imported(sys.modules[home])}.{name}"
        return None

    def _imported(self, module: ModuleType) -> str:
        if module.__name__ in IMPORTED:
            return module.__name__
        if module not in self._names:
            name = self._names[module] = self.fresh(module.__name__.replace(".", "_"))
            alias = "" if name == module.__name__ else f" as {name}"
            self._constants.insert(0, f"import {module.__name__}{alias}  # noqa: E402")
        return self._names[module]

    def _class(self, cls: type) -> str:
        if cls not in self._names:
            self._names[cls], self._members[cls] = self.fresh(cls.__name__), {}
        return self._names[cls]

    def _class_text(self, cls: type) -> str:
        ancestors = [base for base in cls.__mro__[1:] if base in self._members]
        nearest = [a for a in ancestors if not any(a in b.__mro__[1:] for b in ancestors)]
        bases = f"({', '.join(self._names[base] for base in nearest)})" if nearest else ""
        members = sorted(self._members[cls].values(), key=lambda text: "\n" in text)
        body = textwrap.indent("\n\n".join(members) or "pass", "    ")
        return f"class {self._names[cls]}{bases}:\n{body}"

    def fresh(self, wish: str) -> str:
        """A top-level name like `wish` that nothing else in the module has."""
        stem = wish if wish.isidentifier() else "kernel_" + re.sub(r"\W", "", wish, flags=re.ASCII)
        name, count = stem, 1
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
