from collections import Counter

from simparallel.frameworks.campaign import Tally


def test_tallies_add_up_with_their_own_fields_too():
    first = Tally(Counter(checked=2, crashed=1), communicating=1, crashes=["a"])
    second = Tally(Counter(checked=1, crashed=1), communicating=2, crashes=["b"])
    total = first + second
    assert total == Tally(Counter(checked=3, crashed=2), communicating=3, crashes=["a", "b"])
    assert (total.cases, first.cases) == (5, 3)
