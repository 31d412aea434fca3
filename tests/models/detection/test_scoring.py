"""NMS and mAP against their plainest forms, and external classifiers."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_train.errors import UserError
from ds_train.models.detection.scoring import nms, report
from ds_train.models.detection.scoring.classifiers import Classifier
from ds_train.models.detection.scoring.nms import NMS
from ds_train.models.detection.scoring.post_processing import PostProcessing
from ds_train.models.detection.scoring.precision import score_classes, without_duplicates
from ds_train.models.detection.scoring.segments import Segments, overlapping_pairs

spans = st.tuples(st.integers(0, 12), st.integers(1, 6)).map(lambda pair: (pair[0], sum(pair)))
labelled = st.tuples(spans, st.sampled_from("ab"))


def iou(a, b):
    common = max(0, min(a[1], b[1]) - max(a[0], b[0]))
    return common / (a[1] - a[0] + b[1] - b[0] - common)


def segments(entries, scores=None):
    return Segments.of([span for span, _ in entries], [label for _, label in entries], scores)


@given(st.lists(labelled, max_size=15), st.booleans(), st.integers(1, 20), st.integers(0, 99))
def test_soft_nms_is_the_loop_over_each_class(entries, multiclass, most, seed):
    scores, kept = np.random.default_rng(seed).uniform(0.1, 1, len(entries)), []
    for group in "ab" if multiclass else ["ab"]:
        left = [(score, *entry) for score, entry in zip(scores, entries, strict=True) if entry[1] in group]
        while left:
            kept.append(best := left.pop(left.index(max(left))))
            left = [
                (score * math.exp(-(iou(span, best[1]) ** 2) / 0.5), span, label)
                for score, span, label in left
            ]
            left = [candidate for candidate in left if candidate[0] >= 0.05]
    kept = sorted(kept, reverse=True)[:most]
    ours = NMS(min_score=0.05, multiclass=multiclass, max_seg_num=most)(segments(entries, scores))
    assert ours.scores.tolist() == pytest.approx([score for score, _, _ in kept], rel=1e-4)
    assert list(zip(map(tuple, ours.times.tolist()), ours.labels, strict=True)) == [
        candidate[1:] for candidate in kept
    ]


@given(
    st.lists(st.lists(spans, min_size=1, max_size=4, unique=True), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 3), spans, st.integers(1, 4)), max_size=12),
)
def test_average_precision_is_the_loop_over_all_detections(truth, detections):
    detections, claimed, hits = sorted(detections, key=lambda detection: detection[0]), set(), []
    for video, span, _ in sorted(detections, key=lambda detection: detection[2])[::-1]:
        own = truth[video] if video < len(truth) else []
        free = [
            (iou(span, true_span), n)
            for n, true_span in enumerate(own)
            if (video, n) not in claimed and iou(span, true_span) >= 0.5
        ]
        claimed |= {(video, max(free)[1])} if free else set()
        hits.append(bool(free))
    precision = [sum(hits[: rank + 1]) / (rank + 1) for rank in range(len(hits))]
    expected = sum(max(precision[rank:]) for rank, hit in enumerate(hits) if hit) / sum(map(len, truth))
    found = {video: [detection for detection in detections if detection[0] == video] for video in range(4)}
    ours = score_classes(
        {video: segments([(span, "a") for span in own]) for video, own in enumerate(truth)},
        {video: segments([(e[1], "a") for e in own], [e[2] for e in own]) for video, own in found.items()},
        [0.5],
    )
    assert ours["a"].average_precision.tolist() == [pytest.approx(expected)]


ragged = st.tuples(st.integers(-40, 40), st.sampled_from([0, 1, 2, 3, 4, 7, 8, 9, 16, 31, 64, 200])).map(
    lambda drawn: (drawn[0] / 8, sum(drawn) / 8)
)


@given(st.lists(ragged, max_size=25), st.lists(ragged, max_size=25), st.sampled_from([0.01, 0.25, 0.5, 1]))
def test_the_overlapping_pairs_are_those_among_all_pairs(a, b, least):
    expected = [
        (i, j, iou(x, y))
        for i, x in enumerate(a)
        for j, y in enumerate(b)
        if x[1] > x[0] and iou(x, y) >= least
    ]
    pairs = overlapping_pairs(np.reshape(a, (-1, 2)), np.reshape(b, (-1, 2)), least)
    assert sorted(zip(*pairs, strict=True)) == expected


@given(st.lists(st.tuples(st.integers(-6, 6), st.integers(-1, 12), st.sampled_from("ab")), max_size=30))
def test_a_repeat_is_within_a_millisecond_of_an_action_that_was_kept(drawn):
    entries, kept = [((start * 4e-4, end * 4e-4), label) for start, end, label in drawn], []
    for span, label in entries:
        if span[1] > span[0] and not any(
            label == other and np.abs(np.subtract(span, near)).max() <= 1e-3 for near, other in kept
        ):
            kept.append((span, label))
    assert without_duplicates(segments(entries)).to_lists() == segments(kept).to_lists()


def test_scoring_one_long_video_holds_no_matrix_of_all_pairs():
    short = [((3 * number, 3 * number + 2), "a") for number in range(1500)]
    long = [((number, 4500), "a") for number in range(500)]
    tracemalloc.start()
    found = segments(long + short, np.arange(2000))
    scores = score_classes({"v": segments(short)}, {"v": found}, [0.3, 0.7], [1])["a"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores.average_precision.tolist() == [1, 1] and scores.recall.tolist() == [[1], [1]]
    assert peak < 1500 * 2000, "less than a byte for each pair"


def test_voting_in_blocks_moves_segments_as_voting_at_once_does(monkeypatch):
    random = np.random.default_rng(0)
    found = Segments.of(np.sort(random.uniform(0, 9, (50, 2))), ["a"] * 50, random.random(50))
    voting = NMS(multiclass=False, voting_thresh=0.7)
    at_once = voting(found).times
    monkeypatch.setattr(nms, "VOTES_AT_ONCE", 150)
    np.testing.assert_allclose(voting(found).times, at_once, rtol=1e-6)
    assert not np.allclose(at_once, NMS(multiclass=False)(found).times)


def test_without_any_action_there_is_no_map_rather_than_nan(caplog):
    assert (
        report.score_detections({"v": segments([])}, {"v": segments([((0, 1), "a")])}, [0.5], [1]).metrics
        == {}
    )
    assert "there is no mAP" in caplog.text


def test_windows_are_pooled_and_only_what_was_shown_can_be_missed():
    actions = segments([((1, 3), "a"), ((21, 23), "a")]).to_lists()
    seen = [
        dict(
            video="v",
            windows=3,
            span=span,
            actions=actions,
            detections=segments([((1, 3), "a")], [score]).to_lists(),
        )
        for span, score in [((0, 10), 0.8), ((0.5, 15), 0.9)]
    ]
    truth, found = report.by_video(seen, PostProcessing())
    assert truth["v"].times.tolist() == [[1, 3]]
    assert found["v"].scores.tolist() == [0.9, round(0.8 * math.exp(-2), 4)]


@pytest.mark.parametrize(
    ("settings", "row", "expected"),
    [
        (dict(type="CUHKANETClassifier"), [0.1, 0.6, 0.3], [0.3, 0.15]),
        (dict(type="StandardClassifier"), [0.1, 0.6, 0.3], [0.3**0.5, 0.15**0.5]),
        (
            dict(type="StandardClassifier", apply_softmax=True),
            np.log([1, 6, 3]).tolist(),
            [0.3**0.5, 0.15**0.5],
        ),
        (dict(type="TCANetHACSClassifier"), [np.log([1, 6, 3]).tolist()], [0.6, 0.3]),
    ],
)
def test_a_classifier_names_each_segment_for_its_best_classes(tmp_path, settings, row, expected):
    (tmp_path / "scores.json").write_text(json.dumps({"class": ["x", "y", "z"], "results": {"v": row}}))
    classifier = Classifier(**settings, path=tmp_path / "scores.json", topk=2)
    fused = classifier.label_segments("v", segments([((0, 1), "action")], [0.5]))
    assert (fused.labels.tolist(), fused.scores.tolist()) == (["y", "z"], pytest.approx(expected))
    assert classifier.class_scores("w") is None


def test_the_other_two_classifiers(tmp_path):
    matrix, one = np.zeros((12, 101)), segments([((0, 1), "action")], [0.5])
    matrix[11, [0, 25]] = 0.9, 0.4  # UCF-101's first class is none of THUMOS-14's.
    np.save(tmp_path / "uNet.npy", matrix)
    fused = Classifier("UntrimmedNetTHUMOSClassifier", tmp_path / "uNet.npy").label_segments(
        "video_test_0000012", one
    )
    assert fused.to_lists()[1:] == [["Diving"], [0.2]]
    assert Classifier("PseudoClassifier", pseudo_label="x").label_segments("v", one).to_lists()[1:] == [
        ["x"],
        [0.5],
    ]
    with pytest.raises(UserError, match="must be JSON"):
        Classifier("CUHKANETClassifier", tmp_path / "uNet.npy").class_scores("v")
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with pytest.raises(UserError, match="nested more than 64 levels"):
        Classifier("CUHKANETClassifier", tmp_path / "deep.json").class_scores("v")
