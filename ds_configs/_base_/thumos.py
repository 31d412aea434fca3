"""The settings that the THUMOS-14 recipes share, with I3D features as the input.

OpenTAD's annotation file calls the test videos "validation".
"""

_base_ = "opentad.py"

_videos = dict(
    type="ActionFeatures",
    ann_file="data/thumos-14/annotations/thumos_14_anno.json",
    class_map="data/thumos-14/annotations/category_idx.txt",
    data_path="data/thumos-14/features/i3d_actionformer_stride4_thumos",
    filter_gt=True,
    feature_stride=4,
    offset_frames=8,
    whole_frames=True,
    trunc_len=2304,
    crop_ratio=(0.9, 1.0),
)
data = dict(
    train=dict(**_videos, subset_name="training"),
    val=dict(**_videos, subset_name="validation"),
    test=dict(**_videos, subset_name="validation"),
    batch_size=2,
)
