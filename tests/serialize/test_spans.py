from mpnb.serialize.spans import LARGE, Span, Spans, plan_overlaps


def test_a_range_is_found_only_inside_one_span():
    spans = Spans()
    spans.add(Span(20, 30, "second"))
    spans.add(Span(10, 20, "first"))
    assert [spans.holding(*ends).holder for ends in [(10, 20), (20, 21)]] == ["first", "second"]
    assert not any(spans.holding(*ends) for ends in [(5, 12), (15, 25), (29, 31)])


def test_views_go_as_one_only_if_they_overlap_and_are_not_sparse():
    overlapping, touching = [(4, 12, 8), (0, 8, 8)], [(0, 8, 8), (8, 16, 8)]
    columns = [(0, 8 * LARGE, 16), (8, 8 * LARGE + 8, 16)]
    assert plan_overlaps({1: overlapping, 2: touching, 3: columns}) == {1: (0, 12)}
