import pytest

import schedc
from schedc import AllReduce, SchedcError, Topology
from schedc.ir.check import Level, contract, level_of
from schedc.ir.text.parser import parse


def unchanged(module):
    return module


def test_the_pipeline_climbs_the_levels(tmp_path):
    spec, topology = AllReduce((2**16,)), Topology.torus((2, 3))
    schedc.compile(spec, topology, algorithm="torus", compression="int8", dump=tmp_path)
    modules = {path.stem[3:]: parse(path.read_text()) for path in tmp_path.iterdir()}
    for name, level in zip(
        ("input", "compress", "decompose", "lower", "schedule"), Level, strict=True
    ):
        assert level_of(modules[name]) == level
        contract(needs=level)(unchanged)(modules[name])
        for higher in list(Level)[level + 1 :]:
            with pytest.raises(SchedcError, match=f"it is not {Level(level + 1).name.lower()}"):
                contract(needs=higher)(unchanged)(modules[name])


@pytest.mark.parametrize(
    ("attributes", "rule"),
    [
        ("using=nonsense phase=3 after=7", "either `phase` or `after`"),
        ("using=ring after=7", "only an op with a `program`"),
        ("after=7", "only an op with a `program`"),
    ],
)
def test_an_op_cannot_be_at_two_levels(attributes, rule):
    head = "schedc 1\ntopology torus dims=[3]\nspec all_reduce shape=[3]\n"
    body = f"%a = input\n%b = all_reduce %a axes=[x] {attributes}\nreturn %b"
    with pytest.raises(schedc.ParseError, match=rule):
        parse(f"{head}main {{\n{body}\n}}")
