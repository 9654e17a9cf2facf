"""The mathematics of TFA, on plain arrays: no files, images, tables or plots."""
