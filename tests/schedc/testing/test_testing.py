import pytest
from hypothesis import given
from hypothesis import strategies as st

import schedc
from schedc import testing
from schedc.backends import interpreter

RING = schedc.compile(schedc.AllReduce((8,)), schedc.Topology.torus((4,)), algorithm="ring")


@given(testing.topologies(), testing.specs())
def test_specs_without_a_topology_fit_any(topology, spec):
    testing.assert_correct(schedc.compile(spec, topology))


@given(st.data())
def test_a_mutation_is_another_well_formed_schedule(data):
    schedule = data.draw(testing.schedules())
    mutant = data.draw(testing.mutations(schedule))
    assert mutant != schedule
    assert schedc.parse(str(mutant)) == mutant


def test_assert_correct_shows_the_counterexample():
    wrong = schedc.Schedule.from_rounds(RING.spec, RING.topology, RING.rounds()[1:])
    with pytest.raises(AssertionError, match="is missing"):
        testing.assert_correct(wrong)


def test_assert_correct_does_not_rest_on_the_proof_alone(monkeypatch):
    monkeypatch.setattr(interpreter, "step", lambda module, inputs: (inputs, None))
    with pytest.raises(AssertionError, match="Mismatched"):
        testing.assert_correct(RING)
