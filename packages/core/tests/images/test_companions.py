import pytest

from neurobasis.core.images import companion_tables


def touch(folder, *names):
    for name in names:
        (folder / name).touch()
    return [folder / name for name in names]


def test_tables_follow_their_images_by_name(tmp_path):
    images = touch(tmp_path, "run-2_bold.nii", "run-10_bold.nii", "run-1_bold.nii")
    one, two, ten = touch(tmp_path, "run-01_events.tsv", "run-02_events.tsv", "run-10_events.tsv")
    assert companion_tables([one, ten, two], images, "--band") == [two, ten, one]
    with pytest.raises(ValueError, match="--band has no table with the same run"):
        companion_tables([one, two], images, "--band")


def test_tables_without_entities_keep_their_order(tmp_path):
    images, tables = touch(tmp_path, "b.nii", "a.nii"), touch(tmp_path, "y.tsv", "x.tsv")
    assert companion_tables(tables, images, "--band") == tables
    with pytest.raises(ValueError, match="another order"):
        companion_tables([tmp_path / "*.tsv"], images, "--band")
