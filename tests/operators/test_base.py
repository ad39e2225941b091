"""Operators are values: their type and their fields say all."""

import dataclasses
import pickle
from unittest import mock

import pytest

from simparallel.operators import REGISTRY
from simparallel.operators.matmul import MatMul
from simparallel.operators.state import AssignAdd, AssignSub


def test_operators_compare_hash_and_print_by_type_and_fields():
    assert len({MatMul(), MatMul(False, False), MatMul(True), AssignAdd(), AssignSub()}) == 4
    assert MatMul(True) != MatMul(False, True)
    assert MatMul() == mock.ANY
    assert repr(MatMul(True)) == "MatMul(transpose_a=True, transpose_b=False)"
    assert repr(AssignSub()) == "AssignSub()"


def test_an_operator_cannot_change():
    with pytest.raises(dataclasses.FrozenInstanceError):
        MatMul().transpose_a = True


def test_every_built_in_operator_pickles_by_name():
    built_in = [x for x in REGISTRY.values() if x.__module__.startswith("simparallel.")]
    assert [x for x in built_in if pickle.loads(pickle.dumps(x)) is not x] == []
